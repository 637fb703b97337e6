"""The guard in eager mode. Tests that do not take `gpus` need only torch 2.4 and Python 3.9."""

from __future__ import annotations

import ast
import functools
import inspect
import pickle
import subprocess
import sys
from collections import namedtuple
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor as AliasKnownOnlyHere
from torch._subclasses import FakeTensorMode

import devguard
from devguard import _fp8_triton_device_context, device_context, guarded
from devguard.runtime import guard

Pair = namedtuple("Pair", "first second")


def modules_after(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_package_and_its_pytest_plugin_do_not_load_torch():
    assert "torch" not in modules_after("import devguard, devguard.pytest_plugin")


def test_the_guard_loads_neither_triton_nor_the_linter():
    loaded = modules_after("from devguard import guarded; guarded(lambda x: x)(1)")
    assert not loaded & {"triton", "libcst", "rich", "torch._dynamo"}


def test_the_file_can_be_copied_into_any_project():
    source = Path(guard.__file__).read_text()
    assert max(map(len, source.splitlines())) <= 88
    ast.parse(source, feature_version=(3, 9))
    loaded = modules_after(f"import torch, runpy; runpy.run_path({guard.__file__!r})")
    added = {name.partition(".")[0] for name in loaded - modules_after("import torch")}
    assert added <= {"runpy", "pkgutil"}


def test_unsloths_name_and_keyword():
    assert _fp8_triton_device_context is device_context
    context = _fp8_triton_device_context(torch.empty(1), static_device_count=True)
    assert isinstance(context, nullcontext)
    assert not hasattr(devguard, "no_such_name")


@pytest.mark.parametrize("where", ["cpu", "cpu:0", "meta"])
def test_nothing_to_switch_off_the_gpu(where):
    x = torch.empty(1, device=where)
    for argument in (x, x.get_device(), x.device.index, torch.device(where), where):
        assert isinstance(device_context(argument), nullcontext)


@pytest.mark.parametrize("argument", [1.0, [torch.empty(1)], object()])
def test_other_arguments_are_refused(argument):
    with pytest.raises(TypeError, match="a tensor or a device"):
        device_context(argument)


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mtia", "hpu"])
@pytest.mark.parametrize(("count", "current", "switches"), [(1, 0, 0), (2, 1, 0), (2, 0, 1)])
def test_each_backend_switches_only_when_it_must(monkeypatch, kind, count, current, switches):
    device, entered = torch.device(kind, 1), []
    backend = SimpleNamespace(
        device_count=lambda: count,
        current_device=lambda: current,
        device=lambda device: entered.append(device) or ExitStack(),
    )
    monkeypatch.setattr(torch, kind, backend, raising=False)
    context = device_context(SimpleNamespace(device=device))
    assert entered == [device] * switches
    assert isinstance(context, nullcontext) != switches


@pytest.fixture
def selections(monkeypatch):
    """The indices given to the `set_device` of an accelerator that has no device context."""
    history = [0]
    backend = SimpleNamespace(
        device_count=lambda: 2, current_device=lambda: history[-1], set_device=history.append
    )
    monkeypatch.setattr(torch, "hpu", backend, raising=False)
    return history


def test_a_backend_without_a_context_is_set_and_restored(selections):
    with pytest.raises(KeyError), device_context("hpu:1"):
        raise KeyError
    assert selections == [0, 1, 0]


def test_an_index_refers_to_the_machines_accelerator(monkeypatch, selections):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("hpu"))
    with device_context(1):
        assert selections == [0, 1]


def test_guarded_serves_other_accelerators(selections):
    class OnHpu(torch.Tensor):
        device = torch.device("hpu", 1)

    assert guarded(lambda *args: selections[-1])(torch.empty(1), OnHpu()) == 1
    assert selections == [0, 1, 0]


def test_switches_and_restores_even_after_an_exception(gpus):
    for here in (gpus.near, gpus.current, gpus.current.index, "cuda", -1, None):
        assert isinstance(device_context(here), nullcontext)
    for there in (gpus.far, gpus.other, gpus.other.index, str(gpus.other)):
        with pytest.raises(KeyError), device_context(there, static_device_count=True):
            assert torch.cuda.current_device() == gpus.other.index
            assert isinstance(device_context(there), nullcontext)
            raise KeyError
        assert torch.cuda.current_device() == gpus.current.index


def test_guarded_restores_after_an_exception(gpus):
    with pytest.raises(KeyError, match=str(gpus.other.index)):
        guarded(lambda x: {}[torch.cuda.current_device()])(gpus.far)
    assert torch.cuda.current_device() == gpus.current.index


@guarded
def where(n=None, first=None, second=None, **rest):
    return torch.cuda.current_device()


def test_guarded_follows_the_first_gpu_tensor_in_the_signature(gpus):
    near, far, there = gpus.near, gpus.far, gpus.other.index
    assert where(1, far, near) == where(1, second=near, first=far) == there
    assert where(1, second=far) == where(1, extra=far) == where(extra=near, n=far) == there
    assert where(1) == where(1, near, far) == where(near, first=far) == gpus.current.index
    assert where(torch.nn.Parameter(far), near) == there


def test_guarded_passes_over_what_is_on_no_gpu(gpus):
    for nowhere in (None, 0, 2.5, "cuda:0", [], torch.empty(1), torch.empty(1, device="meta")):
        assert where(nowhere, gpus.far) == where(n=nowhere, extra=gpus.far) == gpus.other.index


def test_guarded_looks_one_level_into_lists_and_tuples(gpus):
    for items in ([gpus.far], (None, torch.empty(1), gpus.far), Pair(1, gpus.far)):
        assert where(items, gpus.near) == where(extra=items) == gpus.other.index
    assert where([gpus.near, gpus.far]) == where([gpus.near], gpus.far) == gpus.current.index
    assert where([[gpus.far]]) == where({"x": gpus.far}) == gpus.current.index


def test_devices_and_wrappers_count_only_after_tensors(gpus):
    wrapper = SimpleNamespace(device=gpus.other)
    for holder in (wrapper, gpus.other, [wrapper]):
        assert where(torch.empty(1), holder) == where(extra=holder) == gpus.other.index
        assert where(holder, gpus.near) == where(holder, extra=gpus.near) == gpus.current.index


class Refuses(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Touchy:
    """Fails the test, past any `except Exception`, if it is treated as more than an object."""

    def touch(self, *args):
        pytest.fail("the guard ran an argument's own code")

    __getattr__ = __iter__ = __len__ = __bool__ = __eq__ = __hash__ = touch
    __class__ = property(touch)


class TouchyList(Touchy, list):
    pass


class NotPlacedYet:
    @property
    def device(self):
        raise StopIteration


def odd_arguments():
    with FakeTensorMode():
        fake = torch.empty(1, device="meta")
    fake.fake_device = torch.device("cuda", 100)
    loop = []
    loop.append(loop)
    return [
        *(None, 1, 1j, "cuda:9", b"", [], (), {}, loop, object, torch, iter([1])),
        *(Touchy(), TouchyList([1]), NotPlacedYet(), torch.nn.Linear(1, 1)),
        *(SimpleNamespace(device=each) for each in (None, 9, "x", torch.device("cuda", 100))),
        *(torch.device(each) for each in ("cuda", "cuda:100", "mps:0", "xla:1", "meta:1")),
        *(fake, torch.empty(1, device="meta"), torch.eye(2).to_sparse()),
        *(torch.empty(1).as_subclass(Refuses), torch.nn.UninitializedParameter()),
    ]


def check_odd_arguments():
    identity = guarded(lambda x: x)
    for argument in odd_arguments():
        results = [identity(argument), identity(x=argument), identity([argument])[0]]
        assert all(result is argument for result in results)


def test_no_argument_makes_guarded_raise():
    check_odd_arguments()


def test_no_argument_makes_guarded_raise_with_several_gpus(gpus):
    check_odd_arguments()


def test_guarded_keeps_what_callers_inspect():
    def plain(x: Missing, /, n: int = 2, *, flag=False) -> int:  # noqa: F821
        """Text."""

    wrapped = guarded(plain)
    assert inspect.signature(wrapped) == inspect.signature(plain)
    assert (wrapped.__name__, wrapped.__doc__) == ("plain", "Text.")
    assert pickle.loads(pickle.dumps(where)) is where


def test_guarded_does_not_depend_on_the_names_in_a_module():
    names = {"__builtins__": {}, "torch": None, "context": 1}
    assert guarded(eval("lambda function, self: self", names))(function=1, self=2) == 2


def test_guarded_takes_any_callable():
    assert guarded(functools.partial(pow, 2))(3) == guarded(abs)(-8) == 8
    assert guarded(functools.cache(lambda n: n))(8) == 8


def test_methods_and_autograd_functions(gpus):
    class Layer(torch.autograd.Function):
        @staticmethod
        @guarded
        def forward(x, scale=2):
            return x.new_full((1,), scale * torch.cuda.current_device())

        @staticmethod
        def setup_context(ctx, inputs, output):
            assert inputs[1] == 2

    class Plain:
        @guarded
        def method(self, x):
            return torch.cuda.current_device()

        of_class = classmethod(method)

    assert Layer.apply(gpus.far).item() == 2 * gpus.other.index
    assert Plain().method(gpus.far) == Plain.of_class(gpus.far) == gpus.other.index


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older ones resolve no names of a module")
def test_custom_op_resolves_string_annotations():
    @torch.library.custom_op("devguard_tests::scale", mutates_args=())
    @guarded
    def scale(x: AliasKnownOnlyHere, by: float = 2.0) -> AliasKnownOnlyHere:
        return x * by

    assert scale(torch.ones(1)).item() == 2
    assert "(Tensor x, float by=2." in str(torch.ops.devguard_tests.scale.default._schema)


def test_guarded_refuses_functions_that_suspend():
    def generator(x):
        yield x

    async def coroutine(x):
        return x

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="across `yield` or `await`"):
            guarded(function)
