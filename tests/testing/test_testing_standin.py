"""Tensors must appear on the device where two real GPUs would have them."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from devguard import device_context
from devguard.testing import two_devices
from devguard.testing.selftest import faults


@pytest.fixture
def d():
    with two_devices() as devices:
        yield devices


def in_default_device(x):
    with x.device:
        return torch.ones(2)


def in_guard(x):
    with device_context(x):
        return torch.ones(2, device="cuda")


def in_inference_mode(x):
    with torch.inference_mode():
        return torch.nn.functional.pad(x.half(), (1, 1)).float()


FOLLOW_X = [
    lambda x: x + 1,
    lambda x: x.t()[0].contiguous(),
    lambda x: x.max(0).indices,
    lambda x: x[torch.tensor([1, 0])],
    lambda x: x * torch.tensor(2.0),
    lambda x: x.to(torch.float16),
    lambda x: x.new_zeros(2),
    lambda x: x.new_tensor([1.0]),
    lambda x: torch.cat([x, x]),
    lambda x: torch.empty_like(x),
    lambda x: torch.tensor([1], device=x.device),
    lambda x: torch.arange(2, device=x.get_device()),
    lambda x: torch.range(0, 1, device=x.device),
    lambda x: torch.as_tensor(torch.ones(2), device=x.device),
    lambda x: torch.randn(2, device=x.device, generator=torch.Generator(x.device)),
    lambda x: torch.ones(2).to(x),
    lambda x: torch.ones(2).type_as(x),
    lambda x: torch.ones(2).to(str(x.device), torch.int32, True),
    lambda x: torch.ones(2).pin_memory().cuda(x.device.index, non_blocking=True),
    lambda x: torch.nn.Linear(2, 2).to(x.device.index)(x),
    lambda x: torch.nn.Linear(2, 2).to(device=x.device).weight,
    lambda x: torch.nn.functional.one_hot(x.long(), 3),
    lambda x: x.to_sparse() * 2,
    lambda x: x.to_sparse_csr().to_dense(),
    copy.deepcopy,
    in_default_device,
    in_guard,
    in_inference_mode,
]


@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize("make", FOLLOW_X)
def test_results_are_on_their_inputs_device(d, make):
    result = make(torch.ones(2, 2, device=d.other))
    assert (result.device, result.is_cuda, result.is_cpu) == (d.other, True, False)


def test_moves_copy_only_between_devices(d):
    x = torch.ones(2, device=d.other)
    assert x.to(d.other) is x
    for moved, device in [(x.cuda(), d.current), (x.cpu(), torch.device("cpu"))]:
        assert moved.zero_().device == device
    assert torch.zeros_like(x, device="cuda").copy_(x).device == d.current
    assert x.to("meta").is_meta
    assert (x.device, x.tolist()) == (d.other, [1, 1])


def test_operators_refuse_two_devices(d):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=d.current) + torch.ones(2, device=d.other)


def test_gradients_return_to_each_device(d):
    leaves = [torch.ones(2, device=at, requires_grad=True) for at in ("cpu", d.current, d.other)]
    sum(leaf.to(d.other)[1:].sum() for leaf in leaves).cpu().backward()
    for leaf in leaves:
        assert (leaf.grad.device, leaf.grad.tolist()) == (leaf.device, [0, 1])


def test_a_gradient_that_torch_must_copy_stays_on_its_device(d):
    x = torch.ones(2, 3, device=d.other, requires_grad=True)
    x.t().backward(torch.ones(3, 2, device=d.other))
    assert x.grad.device == d.other


def test_a_model_trains_with_checkpointing(d):
    torch.manual_seed(0)
    model = torch.nn.Linear(faults.SIZE, 1).to(d.other)
    optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.clone()
    x = torch.randn(faults.SIZE, device=d.other)
    checkpoint(lambda x: model(faults.safe(x)), x, use_reentrant=False).backward()
    optimizer.step()
    assert torch.equal(model.weight.grad[0], 2 * x)
    assert not torch.equal(model.weight, before)


def test_questions_about_the_other_device_are_answered(d):
    with device_context(d.other):
        assert torch.cuda.device_count() == torch.accelerator.device_count() >= 2
        assert torch.cuda.get_device_properties().multi_processor_count > 0
        assert torch.cuda.max_memory_allocated() >= 0
        assert torch.cuda.mem_get_info()[1] > 0
        assert torch.cuda.current_stream() != torch.cuda.current_stream(d.current)
        side = torch.cuda.Stream()
        side.wait_event(torch.cuda.current_stream().record_event())
        torch.empty(1, device="cuda").record_stream(side)
        assert side.device == d.other
        torch.cuda.empty_cache()
        torch.cuda.reset_accumulated_memory_stats()
        torch.accelerator.reset_peak_memory_stats()
        assert torch.accelerator.max_memory_allocated() >= 0
        torch.accelerator.synchronize()


def test_a_cpu_tensor_beside_a_gpu_tensor_is_refused(d):
    y = torch.empty(faults.SIZE, device=d.current)
    with pytest.raises(ValueError, match="cpu tensor"):
        faults.double_kernel[(1,)](torch.ones(faults.SIZE), y, faults.SIZE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="simulated devices have no graphs")
def test_a_cuda_graph_can_be_captured(d):
    x, graph = torch.ones(faults.SIZE, device=d.other), torch.cuda.CUDAGraph()
    faults.safe(x)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(d.other)):
        y = faults.safe(x)
    x += 1
    graph.replay()
    assert y.tolist() == [4] * faults.SIZE
