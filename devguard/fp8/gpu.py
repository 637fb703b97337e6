"""What the kernels need to know about a device."""

import functools
from typing import NamedTuple

import torch
from triton import knobs


class Gpu(NamedTuple):
    processors: int
    hopper: bool


def gpu_of(name: str, tensor: torch.Tensor) -> Gpu:
    """The GPU that holds the argument `name`. Raises if the kernels cannot run there."""
    if tensor.is_cuda:
        return _describe(name, tensor.device)
    if tensor.is_cpu and knobs.runtime.interpret:
        return Gpu(processors=1, hopper=False)
    raise ValueError(f"{name} must be on a CUDA or ROCm GPU, not on {tensor.device}")


@functools.cache
def _describe(name: str, device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    # Triton emulates float8_e4m3fn on the AMD GPUs that lack it.
    nvidia = torch.version.hip is None
    if nvidia and capability < (8, 9):
        raise ValueError(
            f"{name} is on {device} ({properties.name}), which has no FP8: "
            "that needs compute capability 8.9 or newer"
        )
    return Gpu(properties.multi_processor_count, hopper=nvidia and capability == (9, 0))
