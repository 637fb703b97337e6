import functools
import inspect
import linecache
import pickle
from contextlib import nullcontext

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from devguard import device_context, guarded
from devguard.testing import (
    DeviceSafetyError,
    NothingCheckedError,
    assert_device_safe,
    hooks,
    selftest,
    two_devices,
    versions,
)
from devguard.testing.selftest import faults
from devguard.testing.selftest.faults import ONE_PROGRAM, SIZE, double_kernel
from devguard.testing.standin import simulated


@pytest.fixture
def x():
    return torch.arange(SIZE, dtype=torch.float32)


def test_the_selftest_passes(capsys):
    assert selftest.main() == 0
    output = capsys.readouterr().out
    assert output.startswith("mode: ")
    assert "FAILED" not in output


def test_the_selftest_fails_with_a_guard_that_does_nothing(monkeypatch, capsys):
    monkeypatch.setattr(faults, "device_context", nullcontext)
    assert selftest.main() == 1
    assert "unguarded launch, guarded: expected right" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "blamed"),
    [
        (faults.unguarded, "double_kernel[ONE_PROGRAM]"),
        (faults.autotuned, "tuned[ONE_PROGRAM]"),
        (faults.output_on_current_device, "double_kernel[ONE_PROGRAM]"),
        (faults.kernel_from_current_device, "compiled[ONE_PROGRAM]"),
        (faults.stream_from_current_device, "stream=side"),
        (faults.device_left_changed, "set_device"),
        (faults.stream_left_changed, "set_stream"),
    ],
)
def test_the_error_names_the_kernel_the_line_and_both_devices(x, function, blamed):
    with pytest.raises(DeviceSafetyError) as caught:
        assert_device_safe(function, x)
    error = caught.value
    assert blamed in linecache.getline(error.filename, error.lineno)
    for part in (f"faults.py:{error.lineno}", "double_kernel", "cuda:0", "cuda:1"):
        assert part in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_an_expected_error_is_raised_at_the_launch_and_only_there(x):
    with two_devices() as d, pytest.raises(DeviceSafetyError):
        faults.unguarded(x.to(d.other))


def test_a_swallowed_error_is_raised_when_the_block_ends(x):
    with pytest.raises(DeviceSafetyError, match="double_kernel"), two_devices() as d:
        faults.with_fallback(faults.unguarded)(x.to(d.other))


def test_a_leak_is_reported_and_repaired(x):
    with two_devices() as d:
        with pytest.raises(DeviceSafetyError, match="not restored"), two_devices():
            torch.cuda.set_stream(torch.cuda.Stream(d.other))
        assert torch.cuda.current_device() == d.current.index
        assert torch.cuda.current_stream(d.other) == torch.cuda.default_stream(d.other)


GUARDS = {
    "the one that --fix writes": lambda x: torch.cuda.device(x.device if x.is_cuda else -1),
    "index": lambda x: torch.cuda.device(x.get_device()),
    "device_of": torch.cuda.device_of,
    "accelerator": lambda x: torch.accelerator.device_index(x.device.index),
    "device module": lambda x: torch.get_device_module(x.device).device(x.device),
    "current stream": lambda x: torch.cuda.stream(torch.cuda.current_stream(x.device)),
    "side stream": lambda x: torch.cuda.Stream(x.device),
}
LOOK_ALIKES = {
    "default device": lambda x: x.device,
    "device type": lambda x: torch.cuda.device(x.device.type),
    "the tensor itself": torch.cuda.device,
    "stream that is already current": lambda x: torch.cuda.current_stream(x.device),
    "side stream of the current device": lambda x: torch.cuda.stream(torch.cuda.Stream()),
}


def launch_inside(guard, x):
    torch.cuda.synchronize(x.device)
    with guard(x):
        y = faults.unguarded(x)
    torch.cuda.synchronize(x.device)
    return y


@pytest.mark.parametrize("name", GUARDS)
def test_every_real_guard_passes(x, name):
    assert torch.equal(assert_device_safe(launch_inside, GUARDS[name], x).cpu(), 2 * x)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_every_look_alike_fails(x, name):
    with pytest.raises(DeviceSafetyError):
        assert_device_safe(launch_inside, LOOK_ALIKES[name], x)


def test_arguments_are_moved_wherever_they_are_and_keep_their_identity(x):
    def inspect_arguments(first, nested, *, fn):
        assert first is nested["list"][0] is fn
        faults.safe(first)
        return first.device.index, torch.cuda.current_device(), nested["list"][1]

    arguments = (inspect_arguments, x, {"list": [x, "text"]})
    assert assert_device_safe(*arguments, fn=x) == (1, 0, "text")
    with two_devices() as d, device_context(d.other):
        assert assert_device_safe(*arguments, fn=x) == (0, 1, "text")


def test_the_result_can_be_differentiated_afterwards(x):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return faults.safe(x)

        @staticmethod
        def backward(ctx, gradient):
            return faults.unguarded(gradient.contiguous())

    assert_device_safe(Double.apply, x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [2.0] * SIZE


def test_a_compiled_kernel_remembers_its_device_between_blocks(x):
    @guarded
    def launch(x):
        return double_kernel[ONE_PROGRAM](x, torch.empty_like(x), SIZE)

    compiled = assert_device_safe(launch, x)
    with two_devices() as d, pytest.raises(DeviceSafetyError, match="loaded on cuda:1"):
        compiled[ONE_PROGRAM](x.to(d.current), x.to(d.current), SIZE)


def test_an_ahead_of_time_kernel_runs(x):
    signature = {"source": "*fp32", "destination": "*fp32", "SIZE": "constexpr"}
    source = triton.compiler.ASTSource(double_kernel, signature, {"SIZE": SIZE})

    def launch(x):
        triton.compile(source)[ONE_PROGRAM](x, x, SIZE)
        return x

    with pytest.raises(DeviceSafetyError):
        assert_device_safe(launch, x)
    assert torch.equal(assert_device_safe(guarded(launch), x).cpu(), 2 * x)


def test_kernels_made_for_the_interpreter_are_checked_too(monkeypatch, x):
    monkeypatch.setattr(faults, "double_kernel", InterpretedFunction(double_kernel.fn))
    with pytest.raises(DeviceSafetyError, match="double_kernel"):
        assert_device_safe(faults.unguarded, x)
    assert torch.equal(assert_device_safe(faults.safe, x).cpu(), 2 * x)


def test_custom_operators_and_compiled_functions_are_checked(x):
    def operator(name, body):
        return torch.library.custom_op(
            f"devguard_test::{name}", mutates_args=(), device_types="cuda"
        )(body)

    with pytest.raises(DeviceSafetyError):
        assert_device_safe(operator("unguarded", faults.unguarded), x)
    for safe in (operator("safe", faults.safe), torch.compile(faults.safe)):
        assert torch.equal(assert_device_safe(safe, x).cpu(), 2 * x)


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for two GPUs with none")
def test_real_mode_over_simulated_hardware(capsys):
    with hooks.Patches() as patches:
        simulated.install(patches)
        assert selftest.main() == 0
    assert capsys.readouterr().out.startswith("mode: real")


def test_every_patch_is_undone_even_after_an_error(x):
    def snapshot():
        owners = [hook.owner for hook in vars(hooks).values() if isinstance(hook, hooks.Hook)]
        owners += [torch, torch.Tensor, torch.cuda.Stream, triton.language, triton.language.tensor]
        owners += [hooks.BACKWARD_NODE.value, faults]
        values = {(id(o), name): value for o in owners for name, value in vars(o).items()}
        return {key: id(value) for key, value in values.items() if not inspect.ismodule(value)}

    assert_device_safe(faults.safe, x)  # the first use imports and initialises things
    before = snapshot()
    with pytest.raises(DeviceSafetyError), two_devices() as d:
        faults.safe(x.to(d.other))
        faults.unguarded(x.to(d.other))
    assert snapshot() == before
    assert not hooks.FUNCTION_MODES()


def test_a_missing_hook_is_an_error(monkeypatch):
    monkeypatch.delattr(hooks.LOAD.owner, hooks.LOAD.name)
    with pytest.raises(RuntimeError, match=r"lack .*CompiledKernel\._init_handles"), two_devices():
        pass


@pytest.mark.parametrize(
    ("library", "version", "message"),
    [
        (torch, "2.8.0+cu128", r"works with torch 2\.10 to .* this is 2\.8\.0\+cu128\.$"),
        (torch, "3.0.0a0+git1", "DEVGUARD_ANY_VERSION=1"),
        (triton, "3.4.0", r"works with Triton 3\.6 to"),
    ],
)
def test_an_unknown_release_is_refused(monkeypatch, library, version, message):
    monkeypatch.delenv("DEVGUARD_ANY_VERSION", raising=False)
    monkeypatch.setattr(library, "__version__", version)
    with pytest.raises(RuntimeError, match=message):
        versions.require()
    monkeypatch.setenv("DEVGUARD_ANY_VERSION", "1")
    versions.require()


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: 2 * x, "launched no Triton kernel"),
        (lambda x: faults.unguarded(x.cuda()), "no launch had a tensor on cuda:1"),
    ],
)
def test_a_call_that_proves_nothing_fails(x, function, why):
    with pytest.raises(NothingCheckedError, match=why):
        assert_device_safe(function, x)


class Scale(torch.nn.Module):
    def __init__(self, double):
        super().__init__()
        self.double_it, self.linear = double, torch.nn.Linear(1, 1, bias=False)
        self.register_buffer("offsets", torch.ones(SIZE))

    def forward(self, x):
        return self.linear(x[:, None])[:, 0] + self.double_it(self.offsets)


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x: assert_device_safe(module, x),
        lambda module, x: assert_device_safe(module.forward, x),
        lambda module, x: assert_device_safe(functools.partial(module, x=x)),
        lambda module, x: assert_device_safe(lambda layers, x: layers[0](x), [module], x),
    ],
)
def test_a_modules_parameters_and_buffers_are_moved_and_put_back(x, call):
    with pytest.raises(DeviceSafetyError, match="was current"):
        call(Scale(faults.unguarded), x)
    module = Scale(faults.safe)
    before = dict(module.state_dict(keep_vars=True))
    call(module, x).sum().backward()
    assert module.linear.weight.grad.item() == x.sum()
    assert all(now is before[name] for name, now in module.state_dict(keep_vars=True).items())


def test_pytest_raises_settles_an_error_anywhere_and_by_any_of_its_classes(x):
    def expect(kind, x):
        with pytest.raises(kind):
            faults.unguarded(x)

    with two_devices() as d:
        for kind in (RuntimeError, AssertionError, Exception):
            expect(kind, x.to(d.other))
