"""The guard under `torch.compile`. Needs only torch 2.5, and uses a GPU if there is one."""

import dataclasses
import enum
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from devguard import device_context, guarded

pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="traces from torch 2.5")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.arange(4.0, device=DEVICE)


def whole(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@dataclasses.dataclass
class Wrapper:
    data: torch.Tensor


class Mode(enum.Enum):
    FAST = 1


@guarded
def double(other, x):
    return 2 * x


def test_many_functions_stay_under_the_recompile_limit(x):
    for n in range(20):
        function = guarded(eval(f"lambda x: x + {n}"))
        assert torch.equal(whole(function)(x), x + n)


def test_a_nested_function_is_compiled_once(x):
    def make():
        return guarded(lambda x: x + 1)

    assert make().__code__ is make().__code__


OTHERS = [
    *(None, 1, 2.5, "text", [], (1, None), {"a": 1}, {1}, range(2), slice(1), Mode.FAST),
    *(torch.float16, torch.Size([1]), torch.device("cpu"), torch.ones(1), [torch.ones(1)]),
    *(Wrapper(torch.ones(1)), Wrapper, torch.nn.ReLU(), torch.nn.ReLU().forward, torch),
    *(torch.relu, torch.ops.aten.relu, len, lambda: 1, functools.partial(max, 1), object()),
]


@pytest.mark.parametrize("other", OTHERS, ids=lambda other: type(other).__name__)
def test_any_argument_before_the_tensor(x, other):
    assert torch.equal(whole(lambda x: double(other, x) + double(x=x, other=other))(x), 4 * x)


def test_arguments_made_while_tracing(x):
    def call(x):
        made = (x.shape, x.size(0), x.stride(), Wrapper(x), lambda: x, x.new_empty, x.device)
        return sum(double(each, x) for each in made)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(compiled(x), 14 * x)


def test_a_function_guarded_while_tracing(x):
    def outer(x):
        @guarded
        def inner(y):
            return x + y

        return inner(y=x)

    assert torch.equal(whole(outer)(x), 2 * x)


def test_methods(x):
    class Layer(torch.nn.Module):
        @guarded
        def forward(self, x):
            return self.half_of(x) + 1

        @staticmethod
        @guarded
        def half_of(x):
            return x / 2

    assert torch.equal(whole(Layer())(x), x / 2 + 1)


def test_forward_and_backward(x):
    class Square(torch.autograd.Function):
        @staticmethod
        @guarded
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @guarded
        def backward(ctx, gradient):
            with device_context(gradient):
                return double(None, gradient * ctx.saved_tensors[0])

    y = whole(lambda x: Square.apply(x))(x.requires_grad_())
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * x)


def test_the_guards_that_fix_writes_inline(x):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            return 2 * t

        @staticmethod
        def backward(ctx, t):
            with torch.cuda.device(t.device if t.device.type == "cuda" else -1):
                y = t + t
            with (torch.xpu if t.device.type == "xpu" else torch.cuda).device(
                t.device if t.device.type in ("cuda", "xpu") else -1
            ):
                return y.clone()

    y = whole(lambda x: Double.apply(x))(x.requires_grad_())
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))


def test_every_way_to_name_a_device(x):
    def call(x):
        for where in (x, x.device, x.get_device(), x.device.index, DEVICE, 0):
            with device_context(where, static_device_count=True):
                x = x + 1
        return x

    assert torch.equal(whole(call)(x), x + 6)


def test_a_graph_break_inside(x):
    @guarded
    def broken(x):
        y = x + 1
        torch._dynamo.graph_break()
        return 2 * y

    assert torch.equal(torch.compile(lambda x: broken(x) + 1, backend="eager")(x), 2 * x + 3)


def test_a_compiled_graph_switches_and_restores():
    script = Path(__file__).with_name("traced_switches.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
