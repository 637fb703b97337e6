"""Each kind of fault, beside its guarded twin. Every function returns twice its argument."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from devguard import device_context, guarded

SIZE = 256
ONE_PROGRAM = (1, 1, 1)


@triton.jit
def double_kernel(source, destination, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(destination + offsets, 2 * tl.load(source + offsets))


def unguarded(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    double_kernel[ONE_PROGRAM](x, y, SIZE)  # devguard: ignore[DG001] the fault to catch
    return y


def safe(x: Tensor) -> Tensor:
    with device_context(x):
        return unguarded(x)


def guard_on_current_device(x: Tensor) -> Tensor:
    with torch.cuda.device("cuda"):
        return unguarded(x)


def autotuned(x: Tensor) -> Tensor:
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    sized = triton.heuristics({"SIZE": lambda args: args["source"].numel()})(double_kernel)
    tuned = triton.autotune(configs, key=[])(sized)
    y = torch.empty_like(x)
    tuned[ONE_PROGRAM](x, y)  # devguard: ignore[DG001] the fault to catch
    return y


def output_on_current_device(x: Tensor) -> Tensor:
    y = torch.empty(SIZE, device="cuda")  # devguard: ignore[DG004] the fault to catch
    with device_context(x):
        double_kernel[ONE_PROGRAM](x, y, SIZE)
    return y


def kernel_from_current_device(x: Tensor) -> Tensor:
    scratch, y = torch.zeros(SIZE, device="cuda"), torch.empty_like(x)
    with device_context(scratch):
        compiled = double_kernel[ONE_PROGRAM](scratch, scratch, SIZE)
    with device_context(x):
        compiled[ONE_PROGRAM](x, y, SIZE)
    return y


def stream_from_current_device(x: Tensor) -> Tensor:
    side, y = torch.cuda.Stream(), torch.empty_like(x)
    with device_context(x):
        compiled = double_kernel.warmup(x, y, SIZE, grid=ONE_PROGRAM)
        torch.cuda.synchronize()
        compiled[ONE_PROGRAM](x, y, SIZE, stream=side.cuda_stream)
        torch.cuda.synchronize()
    return y


def device_left_changed(x: Tensor) -> Tensor:
    torch.cuda.set_device(x.device)  # devguard: ignore[DG003] the fault to catch
    return safe(x)


def stream_left_changed(x: Tensor) -> Tensor:
    with device_context(x):
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        y = unguarded(x)
        torch.cuda.synchronize()
    return y


def stream_restored(x: Tensor) -> Tensor:
    with torch.cuda.stream(torch.cuda.current_stream(x.device)):
        return stream_left_changed(x)


def with_fallback(double: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        try:
            return double(x)
        except Exception:
            return 2 * x

    return run


def in_thread(double: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(double, x).result()

    return run


def through_autograd(double: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, gradient):
            return unguarded(gradient)  # the engine selects the gradient's device

    def run(x: Tensor) -> Tensor:
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(Double.apply(leaf), leaf, x)[0]

    return run


class Fault(NamedTuple):
    name: str
    symptom: str  # words that the error must contain
    faulty: Callable[[Tensor], Tensor]
    fixed: Callable[[Tensor], Tensor]


def _fixed_by_a_guard(name: str, symptom: str, faulty: Callable[[Tensor], Tensor]) -> Fault:
    return Fault(name, symptom, faulty, guarded(faulty))


_ELSEWHERE = "was current, but its tensors are on"
FAULTS = (
    Fault("unguarded launch", _ELSEWHERE, unguarded, safe),
    _fixed_by_a_guard("guard on the wrong device", _ELSEWHERE, guard_on_current_device),
    _fixed_by_a_guard("unguarded autotuned launch", _ELSEWHERE, autotuned),
    Fault("unguarded forward", _ELSEWHERE, through_autograd(unguarded), through_autograd(safe)),
    Fault("unguarded launch in a thread", _ELSEWHERE, in_thread(unguarded), in_thread(safe)),
    Fault("error hidden by a fallback", _ELSEWHERE, with_fallback(unguarded), with_fallback(safe)),
    _fixed_by_a_guard("output on the wrong device", "peer access", output_on_current_device),
    _fixed_by_a_guard("compiled kernel reused", "reused on", kernel_from_current_device),
    _fixed_by_a_guard("another device's stream", "with a stream of", stream_from_current_device),
    _fixed_by_a_guard("device left changed", "current device was changed", device_left_changed),
    Fault("stream left changed", "current stream of", stream_left_changed, stream_restored),
)
