"""Operators that are not torch's plain ones must behave as they do on two real GPUs."""

import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.library import Library, opcheck, triton_op, wrap_triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from devguard import device_context
from devguard.testing import DeviceSafetyError, two_devices
from devguard.testing.selftest import faults
from devguard.testing.selftest.faults import ONE_PROGRAM, SIZE, double_kernel
from devguard.testing.standin import overrides

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.fixture
def d():
    with two_devices() as devices:
        yield devices


@pytest.fixture
def x(d):
    return torch.ones(SIZE, device=d.other)


def wrapped(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty(x.shape, device=x.device)
    wrap_triton(double_kernel)[ONE_PROGRAM](x, y, SIZE)
    return y


def wrapped_and_guarded(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    with torch.cuda.device(x.device):
        return wrapped(x)


def doubled(x):
    return x.tolist() == [2] * SIZE


def test_wrap_triton(x):
    assert doubled(wrapped_and_guarded(x))
    with pytest.raises(DeviceSafetyError) as caught:
        wrapped(x)
    assert caught.value.filename == __file__


def test_a_higher_order_operator_runs_its_branches_on_the_device(x):
    def branch(double):
        return torch.cond(x.sum() > 0, lambda x: double(x + 0), torch.zeros_like, (x,))

    assert doubled(y := branch(faults.safe))
    assert y.device == x.device
    with pytest.raises(DeviceSafetyError):
        branch(faults.unguarded)


@pytest.mark.parametrize("kind", ["triton_op", "custom_op"])
def test_opcheck(x, kind):
    def operator(name, body, fake=torch.empty_like):
        if kind == "triton_op":
            made = triton_op(f"devguard_test::{kind}_{name}", body, mutates_args=())
        else:
            made = torch.library.custom_op(
                f"devguard_test::{kind}_{name}", body, mutates_args=(), device_types="cuda"
            )
            made.register_fake(fake)
        made.register_autograd(lambda ctx, gradient: made(gradient.contiguous()))
        return made

    results = opcheck(operator("safe", wrapped_and_guarded), (x.requires_grad_(),))
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(DeviceSafetyError):
        opcheck(operator("unguarded", wrapped), (x,))
    if kind == "custom_op":
        with pytest.raises(Exception, match="test_faketensor failed"):
            opcheck(operator("misshapen", wrapped_and_guarded, lambda x: x.new_empty(1)), (x,))


# `isfinite` has no kernel of its own on any device: torch takes it apart into other operators.
@pytest.mark.parametrize("name", ["abs", "isfinite"])
@pytest.mark.parametrize("before_the_block", [False, True])
def test_a_kernel_registered_for_aten(name, before_the_block):
    operator, double, library = getattr(torch, name), faults.safe, Library("aten", "IMPL")
    if before_the_block:
        library.impl(name, lambda x: double(x), "CUDA")
    try:
        with two_devices() as d:
            if not before_the_block:
                library.impl(name, lambda x: double(x), "CUDA")
            x = torch.ones(SIZE, device=d.other)
            assert doubled(operator(x))
            assert operator(x.cpu()).tolist() == [1] * SIZE
            double = faults.unguarded
            with pytest.raises(DeviceSafetyError):
                operator(x)
            library._destroy()
            assert operator(x).tolist() == [1] * SIZE
    finally:
        library._destroy()


def test_such_a_kernel_needs_no_guard_where_torch_has_selected_the_device(x):
    library = Library("aten", "IMPL")
    library.impl("tanh_backward", lambda gradient, output: faults.unguarded(output * 0 + 1), "CUDA")
    library.impl("index.Tensor", lambda x, indices: faults.unguarded(x), "CUDA")
    try:
        assert doubled(x[x.long()])
        assert doubled(torch.autograd.grad(x.requires_grad_().tanh().sum().cpu(), x)[0])
    finally:
        library._destroy()


def test_nor_does_a_hook_or_a_checkpoint_in_backward(x):
    x.requires_grad_().register_hook(lambda gradient: faults.unguarded(gradient.contiguous()))
    with device_context(x):
        y = checkpoint(lambda x: x * faults.unguarded(x) / 2, x, use_reentrant=False)
    y.sum().backward()
    assert doubled(x.grad)


def test_one_such_kernel_can_use_another(x):
    library = Library("aten", "IMPL")
    library.impl("abs", faults.safe, "CUDA")
    library.impl("isfinite", lambda x: x.abs().abs(), "CUDA")
    try:
        assert x.isfinite().tolist() == [4] * SIZE
    finally:
        library._destroy()


def test_a_kernel_registered_for_aten_is_given_numbers_as_numbers(x):
    library = Library("aten", "IMPL")
    library.impl("mul.Tensor", lambda x, number: faults.safe(x) + number, "CUDA")
    try:
        assert (x * 5).tolist() == [7] * SIZE
    finally:
        library._destroy()


def test_an_object_that_stands_for_a_tensor_is_checked(x):
    class Strided:
        def __init__(self, tensor):
            self.dtype, self.data_ptr, self._tensor = tensor.dtype, tensor.data_ptr, tensor

    with pytest.raises(DeviceSafetyError):
        double_kernel[ONE_PROGRAM](Strided(x), Strided(x), SIZE)
    with device_context(x):
        double_kernel[ONE_PROGRAM](Strided(x), Strided(x), SIZE)
    assert doubled(x)


def test_a_factory_registered_for_aten_is_told_its_device(d):
    def ones(size, *, device, **options):
        return faults.safe(torch.full(size, 1.0, device=device))

    library = Library("aten", "IMPL")
    library.impl("ones", ones, "CUDA")
    try:
        assert doubled(y := torch.ones(SIZE, device=d.other))
        assert (y.device, torch.ones(1).item()) == (d.other, 1)
    finally:
        library._destroy()


class Wrapper(torch.Tensor):
    """Like a quantised weight, whose operators launch kernels."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args = tree_map_only(cls, lambda wrapper: faults.safe(wrapper.inner), args)
        return func(*args, **(kwargs or {}))


class Handler(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.abs:
            return faults.safe(args[0].as_subclass(torch.Tensor))
        return super().__torch_function__(func, types, args, kwargs)


def test_a_subclass_of_tensor_sees_its_device(x):
    for tensor in (Wrapper(x), x.as_subclass(Handler)):
        assert doubled(y := torch.abs(tensor))
        assert tensor.device == y.device == x.device


def test_data_parallel_splits_a_batch_and_sums_its_gradients(d):
    seen, layer = [], torch.nn.Linear(2, 1, bias=False).to(d.current)
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output.device.index))
    y = torch.nn.DataParallel(layer, [d.current, d.other])(torch.ones(4, 2, device=d.current))
    y.sum().backward()
    assert sorted(seen) == sorted([d.current.index, d.other.index])
    assert (y.device, y.shape, layer.weight.grad.tolist()) == (d.current, (4, 1), [[4, 4]])


def test_saving_and_loading_keep_or_map_the_device(d, x):
    def reloaded(tensor, **options):
        torch.save(tensor, file := io.BytesIO())
        file.seek(0)
        return torch.load(file, **options)

    assert reloaded(x).device == d.other
    assert reloaded(x, map_location="cpu").is_cpu
    assert reloaded(x, map_location="cuda").device == d.current
    assert doubled(faults.safe(reloaded(x.cpu(), map_location=d.other)))


def test_products_take_an_out_dtype(d):
    a = torch.full((16, 16), 1 + 2**-7, device=d.other, dtype=torch.bfloat16)
    exact = a.double() @ a.double()
    assert torch.equal(torch.mm(a, a, out_dtype=torch.float32), exact.float())
    total = torch.addmm(a.float(), a, a, out_dtype=torch.float32, beta=2)
    assert (total.device, total.tolist()) == (d.other, (2 * a.double() + exact).tolist())


def test_operators_for_which_torch_itself_has_python_kernels(x):
    assert not overrides.any_for_aten()
    outer = torch.bmm(x[None, :, None], x[None, None])
    assert (outer.device, outer[0].tolist()) == (x.device, x.outer(x).tolist())
    assert x.topk(1).values == x.max()


def test_attention_with_a_backend_that_only_gpus_have(d):
    q = torch.ones(1, 1, 8, 16, device=d.other, dtype=torch.float16)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, q, q), q)


def test_fake_tensors_and_export(x):
    with FakeTensorMode() as mode:
        assert (mode.from_tensor(x) * 2).device == x.device
    exported = torch.export.export(torch.nn.Linear(SIZE, 2).to(x.device), (x,))
    assert exported.module()(x).device == x.device


@pytest.mark.skipif(torch.cuda.is_available(), reason="about simulated mode")
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", None])
def test_a_process_group_of_one(x, backend):
    dist.init_process_group(
        backend, store=dist.HashStore(), rank=0, world_size=1, device_id=x.device
    )
    try:
        total, gathered = x.clone(), torch.empty_like(x)
        dist.all_reduce(total)
        dist.all_gather([gathered], total, group=dist.new_group([0]))
        dist.all_gather_into_tensor(gathered[None], total)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    assert (gathered.device, gathered.tolist()) == (x.device, x.tolist())


def test_a_recurrent_layer(x):
    packed = torch.nn.utils.rnn.pack_sequence([x[None]])
    output, _ = torch.nn.LSTM(SIZE, 2).to(x.device)(packed)
    output.data.sum().backward()
    assert (output.data.device, output.data.shape) == (x.device, (1, 2))
    assert output.batch_sizes.is_cpu


@pytest.mark.parametrize("pin", [torch.Tensor.pin_memory, torch.ops.aten.pin_memory])
def test_pinned_memory(d, pin):
    assert pin(torch.ones(2)).is_pinned()


def test_a_compiled_kernel_has_a_hash(x):
    with device_context(x):
        hashes = [double_kernel.warmup(t, t, SIZE, grid=ONE_PROGRAM).hash for t in (x, x, x.half())]
    assert hashes[0] == hashes[1] != hashes[2]


def test_nvtx(x):
    with torch.cuda.nvtx.range("step"):
        torch.cuda.nvtx.mark("launch")
        assert doubled(faults.safe(x))
    torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("other"))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: host.mul_(x),
        lambda x, host: torch.cat([x, host]),
        lambda x, host: x @ host,
        lambda x, host: host[x.long()],
        lambda x, host: x + x.cpu(),
        lambda x, host: x + torch.from_numpy(host.numpy()),
    ],
)
def test_host_and_gpu_tensors_do_not_mix(x, mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(x, torch.ones(SIZE))


def test_what_torch_allows_of_host_tensors(x):
    leaf = x.clone().requires_grad_()
    y = leaf[torch.tensor([0, 1])] * torch.tensor(2.0) + leaf[[2, 3]]
    y[torch.tensor([True, False])] = 0
    torch.cat([y, leaf.diag().trace()[None], leaf.cumprod(0)[:1]]).sum().backward()
    assert (leaf.grad.device, leaf.grad[:4].tolist()) == (x.device, [2, 3, 1, 2])
    assert x.clone().copy_(torch.zeros(SIZE)).device == x.device
    assert torch.zeros(SIZE).copy_(x).is_cpu


@pytest.mark.parametrize(
    "key",
    [torch.tensor([True, False]), torch.tensor([0]), (torch.tensor([0]), ...), [0], np.array([0])],
)
def test_a_number_is_assigned_through_host_indices(d, key):
    y = torch.ones(2, device=d.other)
    y[key] = 0
    assert y.tolist() == [0, 1]


def test_a_sparse_tensor_moves_its_parts(x):
    rows, columns, values = torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1)
    csr = torch.sparse_csr_tensor(rows, columns, values, device=x.device, check_invariants=True)
    coo = torch.sparse_coo_tensor(columns[None], x[:1], check_invariants=True)
    parts = csr.col_indices(), csr.values(), coo.coalesce().indices(), coo.to_dense()
    assert {part.device for part in parts} == {x.device}
    assert (columns.is_cpu, values.is_cpu) == (True, True)


def test_autocast_applies_to_gpu_tensors_alone(x):
    with torch.autocast("cuda", torch.bfloat16):
        assert (x[None] @ x[:, None]).dtype == torch.bfloat16
        assert (x[None].cpu() @ x[:, None].cpu()).dtype == torch.float32


def test_a_test_may_mock_torchs_autocast_query(x, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda: True)
    assert (x[None] @ x[:, None]).dtype == x.dtype


def test_a_generators_state_is_a_seed_and_an_offset_that_replay(d):
    with device_context(d.other):
        torch.cuda.manual_seed(7)
        assert torch.cuda.get_rng_state().view(torch.int64).tolist() == [7, 0]
        torch.rand(2, device=d.other)
        state, first = torch.cuda.get_rng_state(), torch.rand(2, device=d.other)
        torch.cuda.set_rng_state(state)
        assert torch.equal(torch.rand(2, device=d.other), first)
