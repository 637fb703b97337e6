"""What the kernels need to know about a device."""

from typing import NamedTuple

import torch
from triton import knobs


class Gpu(NamedTuple):
    processors: int
    # An H100 or a relative, for which the kernels have faster paths.
    hopper: bool


def describe(name: str, device: torch.device) -> Gpu:
    """The GPU that holds the argument `name`. Raises if the kernels cannot run there."""
    if device.type == "cpu" and knobs.runtime.interpret:
        return Gpu(processors=1, hopper=False)
    if device.type != "cuda":
        raise ValueError(f"{name} must be on a CUDA or ROCm GPU, not on {device}")
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    # Triton emulates float8_e4m3fn on the AMD GPUs that lack it.
    nvidia = torch.version.hip is None
    if nvidia and capability < (8, 9):
        raise ValueError(
            f"{name} is on {device} ({properties.name}), which has no FP8: "
            "that needs compute capability 8.9 or newer"
        )
    # Triton's interpreter, which `two_devices` uses without a GPU, lacks Hopper's instructions.
    interpreted = knobs.runtime.interpret or properties.name.endswith("(simulated)")
    hopper = nvidia and capability == (9, 0) and not interpreted
    return Gpu(properties.multi_processor_count, hopper)
