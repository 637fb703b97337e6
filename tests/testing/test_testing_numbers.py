"""Kernels give the same numbers on simulated devices as on a GPU, where these tests also run."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language import sigmoid
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.runtime.errors import InterpreterError
from triton.tools.tensor_descriptor import TensorDescriptor

from devguard import guarded
from devguard.testing import assert_device_safe

SIDE = 32
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about simulated mode")


@triton.jit
def apply_kernel(source, destination, scalar, BODY: tl.constexpr, SIDE: tl.constexpr):
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(destination + offsets, BODY(tl.load(source + offsets), scalar))


def run(body, x, scalar=0.0, dtype=torch.float32):
    @guarded
    def launch(x):
        y = torch.empty_like(x, dtype=dtype)
        apply_kernel[(1,)](x, y, scalar, body, SIDE)
        return y

    return assert_device_safe(launch, x).cpu()


@pytest.fixture
def x():
    return torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0))


@triton.jit
def identity(x, scalar):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(x, dtype):
    x[0, :6] = torch.tensor([1.97, 127.9, 17.0, 19.0, 2**-10, torch.nan])
    narrow = run(identity, x, dtype=dtype)
    torch.testing.assert_close(run(identity, narrow), x.to(dtype).float(), equal_nan=True)


def test_fp8_casts_saturate(x):
    assert torch.equal(
        run(identity, 500 * x.sign(), dtype=torch.float8_e4m3fn).float(), 448 * x.sign()
    )


def test_a_cast_can_round_towards_zero(x):
    @triton.jit
    def body(x, scalar):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    assert torch.equal(run(body, x), (x.view(torch.int32) & ~0xFFFF).view(torch.float32))


def test_bfloat16_arithmetic(x):
    @triton.jit
    def body(x, scalar):
        return tl.where(x < -0.5, -x * x, x + 1.5) + tl.sum(x, 1)[:, None]

    x = (2 * x).round() / 2  # so that every step is exact
    assert torch.equal(
        run(body, x.bfloat16()), torch.where(x < -0.5, -x * x, x + 1.5) + x.sum(1, True)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_dot(x, dtype):
    @triton.jit
    def body(x, scalar):
        return tl.dot(x, x)

    x = x.round()
    assert torch.equal(run(body, x.to(dtype)), x @ x)


def test_dot_takes_every_precision_of_a_gpu(x):
    @triton.jit
    def body(x, scalar):
        return tl.dot(x, x, input_precision="bf16x3")

    assert torch.equal(run(body, x.round()), x.round() @ x.round())


def test_scalars_and_loop_variables_are_tensors(x):
    @triton.jit
    def body(x, scalar):
        for i in range(scalar.to(tl.int32)):
            x += i.to(tl.float32)
        return tl.where((scalar > 0) & (x > 3), x, 0)

    torch.testing.assert_close(run(body, x, 3.5), torch.where(x > 0, x + 3, 0))


def test_libdevice_however_it_is_imported(x):
    @triton.jit
    def body(x, scalar):
        return tanh(x) + libdevice.erf(x) + tl.extra.cuda.libdevice.fast_expf(x) + sigmoid(x)

    torch.testing.assert_close(run(body, x), x.tanh() + x.erf() + x.exp() + x.sigmoid())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_python_operators_work_on_blocks(x):
    @triton.jit
    def body(x, scalar):
        return tl.where(x > -1 and not x > 1, max(x, scalar), 5)

    assert torch.equal(run(body, x), torch.where(x.abs() <= 1, x.relu(), 5))


def test_unsigned_numbers_can_be_inverted(x):
    @triton.jit
    def body(x, scalar):
        return (~x.to(tl.uint16)).to(tl.float32)

    assert torch.equal(run(body, x.abs().floor()), 65535 - x.abs().floor())


def test_closures_and_methods(x):
    @triton.jit
    def total(x):
        return x.sum(0, keep_dims=True)

    @triton.jit
    def body(x, scalar):
        return x - total(x)

    torch.testing.assert_close(run(body, x), x - x.sum(0))


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper"
)
def test_descriptors_and_dependent_launches(x):
    @triton.jit
    def copy_kernel(source, destination):
        tl.extra.cuda.gdc_wait()
        destination.store([0, 0], source.load([0, 0]))

    def launch(x):
        y = torch.empty_like(x)
        copy_kernel[(1,)](*(TensorDescriptor.from_tensor(t, [SIDE, SIDE]) for t in (x, y)))
        return y

    with pytest.raises(AssertionError, match="copy_kernel"):
        assert_device_safe(launch, x)
    assert torch.equal(assert_device_safe(guarded(launch), x).cpu(), x)


@needs_no_gpu
def test_what_cannot_be_interpreted_is_an_error(x):
    @triton.jit
    def body(x, scalar):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    with pytest.raises(InterpreterError, match="inline_asm"):
        run(body, x)
