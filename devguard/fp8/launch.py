"""The one place from which the FP8 kernels are launched."""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime import driver

from devguard import device_context
from devguard.fp8.gpu import Gpu

# How many combinations of shape and dtype each function remembers its launch for.
REMEMBERED = 4096


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first.

    Triton looks through all arguments on each call to find the compiled kernel, which takes
    longer than a small kernel runs. This looks once for each device. In return, every call must
    pass `dense` tensors of the same dtypes, and None in the same places.
    """

    def __init__(self, kernel: Any, programs: int, *numbers: int, **options: int) -> None:
        self.kernel = kernel
        self.grid = (programs, 1, 1)
        self.numbers = numbers
        # Triton 3.9 warns unless told, because its default is about to change.
        self.options = {"enable_fp_fusion": True, **options}
        self._compiled: dict[int, Callable[..., None]] = {}

    def __call__(self, output: torch.Tensor, *inputs: Any) -> None:
        index = output.get_device()
        with device_context(output):
            if run := self._compiled.get(index):
                run(output, *inputs, *self.numbers, stream=driver.active.get_current_stream(index))
                return
            compiled = self.kernel[self.grid](output, *inputs, *self.numbers, **self.options)
            if compiled is not None:  # under TRITON_INTERPRET=1 nothing is compiled
                self._compiled[index] = compiled[self.grid]


def overlap_option(gpu: Gpu) -> dict[str, int]:
    """On Hopper a kernel may start before the previous one ends, which hides its set-up.

    It must then call `gdc_wait` before it reads or writes global memory, and can call
    `gdc_launch_dependents` to let the next kernel start likewise.
    """
    return {"launch_pdl": True} if gpu.hopper else {}


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy of it, contiguous and starting on a multiple of 16 bytes."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_scales(scales: torch.Tensor) -> torch.Tensor:
    """In a dtype that `formats.widen_scale` reads."""
    dtype = scales.dtype
    if dtype is torch.float8_e8m0fnu:  # which Triton lacks
        return dense(scales.view(torch.uint8))
    return dense(scales.float() if dtype is torch.float64 else scales)
