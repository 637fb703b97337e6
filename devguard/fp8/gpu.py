"""What the kernels need to know about a device."""

import math
from typing import NamedTuple

import torch
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

# What an H100 reads from its memory. Estimates of time use it to choose between tilings.
BYTES_PER_MICROSECOND = 2.8e6


class Gpu(NamedTuple):
    processors: int
    # An H100 or a relative, for which the kernels have faster paths.
    hopper: bool
    # It can convert to float8_e4m3fn and multiply in it.
    fp8: bool = True


def describe(device: torch.device) -> Gpu | None:
    """None for anything but a CUDA or ROCm GPU."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    # Triton emulates float8_e4m3fn on the AMD GPUs that lack it.
    nvidia = torch.version.hip is None
    # Hopper's paths hold PTX, which only Triton's driver for NVIDIA's GPUs can run.
    runs_ptx = not knobs.runtime.interpret and isinstance(driver.active, CudaDriver)
    return Gpu(
        properties.multi_processor_count,
        hopper=nvidia and capability == (9, 0) and runs_ptx,
        fp8=not nvidia or capability >= (8, 9),
    )


def require_fp8(name: str, device: torch.device) -> Gpu:
    """The GPU that holds the argument `name`. Raises unless it has FP8 arithmetic."""
    if device.type == "cpu" and knobs.runtime.interpret:
        return Gpu(processors=1, hopper=False)
    gpu = describe(device)
    if gpu is None:
        raise ValueError(f"{name} must be on a CUDA or ROCm GPU, not on {device}")
    if not gpu.fp8:
        raise ValueError(
            f"{name} is on {device} ({torch.cuda.get_device_name(device)}), which has no FP8: "
            "that needs compute capability 8.9 or newer. fp8_linear runs without it"
        )
    return gpu


def overlapped(*times: float) -> float:
    """The time for work that overlaps well but not perfectly: a little over the longest."""
    return math.pow(sum(time**3 for time in times), 1 / 3)
