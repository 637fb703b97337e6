"""The guard round a real launch: with Inductor and a Triton kernel where there is a GPU."""

import pytest
import torch
import triton
import triton.language as tl

import devguard
from devguard import device_context, guarded


@triton.jit
def triple_kernel(source, destination):
    offsets = tl.arange(0, 8)
    tl.store(destination + offsets, 3 * tl.load(source + offsets))


def triple(x):
    if not x.is_cuda:
        return 3 * x
    y = torch.empty_like(x)
    triple_kernel[(1,)](x, y)
    return y


def with_context(x):
    with devguard.device_context(x):
        return triple(x)


def with_context_of_device(x):
    with device_context(x.device):
        return triple(x)


def with_torch_guard(x):
    with torch.cuda.device(x.device if x.is_cuda else -1):
        return triple(x)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    "body", [with_context, with_context_of_device, with_torch_guard, guarded(triple)]
)
def test_traces_as_one_graph(body, in_function):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return body(x)

        @staticmethod
        def backward(ctx, gradient):
            return body(gradient.contiguous())

    has_gpu = torch.cuda.is_available()
    x = torch.arange(8.0, device="cuda" if has_gpu else "cpu", requires_grad=in_function)
    torch.compiler.reset()
    y = torch.compile(
        (lambda x: Triple.apply(x)) if in_function else body,
        fullgraph=True,
        backend="inductor" if has_gpu else "aot_eager",
    )(x)
    assert torch.equal(y, 3 * x)
    if in_function:
        assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], 3 * x)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_body_of_a_triton_op(compiled):
    @torch.library.triton_op(f"devguard_tests::triple_{compiled}", mutates_args=())
    @guarded
    def operator(x: "torch.Tensor") -> "torch.Tensor":
        if not x.is_cuda:
            return 3 * x
        y = torch.empty_like(x)
        torch.library.wrap_triton(triple_kernel)[(1,)](x, y)
        return y

    has_gpu = torch.cuda.is_available()
    x = torch.arange(8.0, device="cuda" if has_gpu else "cpu")
    backend = "inductor" if has_gpu else "aot_eager"
    call = torch.compile(lambda x: operator(x), fullgraph=True, backend=backend)
    assert torch.equal((call if compiled else operator)(x), 3 * x)


def test_a_kernel_among_the_arguments_traces():
    @guarded
    def launch(kernel, grid, dtype, x):
        return triple(x)

    x = torch.arange(8.0, device="cuda" if torch.cuda.is_available() else "cpu")
    call = torch.compile(
        lambda x: launch(triple_kernel, lambda meta: (1,), tl.float32, x),
        fullgraph=True,
        backend="eager",
    )
    assert torch.equal(call(x), 3 * x)
