import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import devguard
from devguard import _fp8_triton_device_context, device_context, guarded
from devguard.testing import two_devices


def modules_after(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_package_and_its_pytest_plugin_do_not_load_torch():
    assert "torch" not in modules_after("import devguard, devguard.pytest_plugin")


def test_the_guard_loads_neither_triton_nor_the_linter():
    loaded = modules_after("from devguard import device_context")
    assert not loaded & {"triton", "libcst", "rich", "tomli"}


def test_both_names_are_one_function():
    assert _fp8_triton_device_context is device_context
    assert not hasattr(devguard, "no_such_name")


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_nothing_to_switch_off_the_gpu(where):
    for argument in (torch.empty(1, device=where), torch.device(where), where):
        assert isinstance(device_context(argument), nullcontext)


@pytest.mark.parametrize("argument", [None, 1, [torch.empty(1)]])
def test_other_arguments_are_refused(argument):
    with pytest.raises(TypeError, match="a tensor or a device"):
        device_context(argument)


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(("count", "current", "switches"), [(1, 0, 0), (2, 1, 0), (2, 0, 1)])
def test_each_backend_switches_only_when_it_must(monkeypatch, kind, count, current, switches):
    backend, device, entered = getattr(torch, kind), torch.device(kind, 1), []
    monkeypatch.setattr(backend, "device_count", lambda: count)
    monkeypatch.setattr(backend, "current_device", lambda: current)
    monkeypatch.setattr(backend, "device", entered.append)
    context = device_context(SimpleNamespace(device=device))
    assert entered == [device] * switches
    assert isinstance(context, nullcontext) != switches


def test_switches_and_restores_even_after_an_exception():
    with two_devices() as d:
        x = torch.empty(1, device=d.other)
        assert isinstance(device_context(d.current), nullcontext)
        assert isinstance(device_context("cuda"), nullcontext)
        with pytest.raises(KeyError), device_context(x):
            assert torch.cuda.current_device() == d.other.index
            assert isinstance(device_context(x), nullcontext)
            raise KeyError
        assert torch.cuda.current_device() == d.current.index


def test_guarded_follows_the_first_tensor_in_the_signature():
    @guarded
    def where(n, first=None, second=None, **rest):
        return torch.cuda.current_device()

    assert where.__name__ == "where"
    with two_devices() as d:
        near, far = torch.empty(1, device=d.current), torch.empty(1, device=d.other)
        assert where(1, far, near) == where(1, second=near, first=far) == d.other.index
        assert where(1, second=far) == where(1, extra=far) == d.other.index
        assert where(1) == where(1, near, far) == d.current.index


def test_guarded_refuses_functions_that_suspend():
    def generator(x):
        yield x

    async def coroutine(x):
        return x

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="across `yield` or `await`"):
            guarded(function)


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
