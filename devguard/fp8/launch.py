"""The one place from which the FP8 kernels are launched."""

from typing import Any

import torch
from triton import knobs
from triton.runtime import driver

from devguard import _fp8_triton_device_context

# How many combinations of shape and dtype each function remembers its launch for.
REMEMBERED = 4096


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first.

    Triton looks through all arguments on each call to find the compiled kernel, which takes
    longer than a small kernel runs. This looks once for each device. In return, every call must
    pass `dense` tensors of the same dtypes.
    """

    def __init__(self, kernel: Any, programs: int, *numbers: int, **options: int) -> None:
        self.kernel = kernel
        self.grid = (programs, 1, 1)
        self.numbers = numbers
        # Triton 3.9 warns unless told, because its default is about to change.
        self.options = {"enable_fp_fusion": True, **options}
        self._compiled: dict[torch.device, Any] = {}

    def __call__(self, output: torch.Tensor, *inputs: Any) -> None:
        device = output.device
        arguments = (output, *inputs, *self.numbers)
        with _fp8_triton_device_context(output):
            # Under TRITON_INTERPRET=1 nothing is compiled, and this stays None.
            compiled = self._compiled.get(device)
            if compiled is None or _is_profiled():
                self._compiled[device] = self.kernel[self.grid](*arguments, **self.options)
                return
            stream = driver.active.get_current_stream(device.index)
            handles = (stream, compiled.function, compiled.packed_metadata)
            # The Nones stand for a profiler's metadata and its two hooks.
            compiled.run(*self.grid, *handles, None, None, None, *arguments)


def _is_profiled() -> bool:
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy of it, contiguous and starting on a multiple of 16 bytes."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
