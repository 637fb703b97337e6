"""Beside a real GPU most calls skip the dispatch mode, and nothing else may change for it."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from devguard.testing import DeviceSafetyError, two_devices
from devguard.testing.selftest import faults
from devguard.testing.standin import placement, shortcut


@pytest.fixture
def d(monkeypatch):
    with two_devices() as devices:
        if devices.mode == "real":
            pytest.skip("about the stand-ins")
        with monkeypatch.context() as patch:
            patch.setattr(placement, "is_simulated", lambda: False)  # the host plays the GPU
            yield devices


@pytest.fixture
def x(d):
    return torch.ones(2, faults.SIZE, device=d.other)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x + x,
        lambda x: x.half()[..., :2] * 2,
        lambda x: x.to(torch.int32),
        lambda x: x.max(0).indices,
        lambda x: torch.cat([x, x], dim=1),
        lambda x: torch.add(input=x, other=x),
        lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]),
        lambda x: torch.nn.functional.linear(x, x),
        lambda x: torch.zeros(2, device=x.device),
        lambda x: x.new_tensor([1.0]),
    ],
)
def test_an_ordinary_call_skips_the_dispatch_mode(d, x, make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shortcut, "dispatch", lambda *call: pytest.fail(f"dispatched {call[0]}"))
        result = make(x)
    assert result.device == d.other
    with pytest.raises(DeviceSafetyError, match="same device"):
        result + torch.ones(1, device=d.current)


def test_gradients_are_on_their_device(d, x):
    (x.requires_grad_() @ x.T).softmax(0).exp().sum().backward()
    assert x.grad.device == d.other


def test_an_error_leaves_the_mode_on(d, x):
    with pytest.raises(RuntimeError, match="shape"):
        x.view(3)
    with pytest.raises(DeviceSafetyError):
        x + torch.ones(1, device=d.current)


def test_the_users_dispatch_mode_hears_the_call(x):
    with FlopCounterMode(display=False) as counter:
        x @ x.T
    assert counter.get_total_flops() == 2 * 2 * 2 * faults.SIZE


def test_so_does_a_function_mode_from_before_the_block():
    heard = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func)
            return func(*args, **(kwargs or {}))

    with Listener(), two_devices() as d, pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "is_simulated", lambda: False)
        torch.tanh(torch.ones(1, device=d.other))
    assert torch.tanh in heard


def test_a_hook_sees_where_a_saved_tensor_is(d, x):
    seen = []

    def pack(tensor):
        seen.append(tensor.device)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torch.nn.functional.normalize(x.requires_grad_())
    assert set(seen) == {d.other}


def test_a_custom_operators_launch_is_judged(x):
    @torch.library.custom_op("devguard_test::shortcut", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return faults.unguarded(x)

    with pytest.raises(DeviceSafetyError):
        double(x[0])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacrev])
def test_a_transforms_results_are_on_their_device(d, x, transform):
    assert transform(lambda x: (x.exp() * x).sum())(x).device == d.other
    assert torch.func.grad_and_value(lambda x: x.exp().sum())(x)[1].device == d.other


def test_so_is_a_tangent(d, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.clone()).exp()
        assert forward_ad.unpack_dual(dual).tangent.device == d.other
