import re
from types import SimpleNamespace

import pytest
import torch
import triton
from fp8_cases import operands
from triton.backends.nvidia.driver import CudaDriver

from devguard import fp8
from devguard.fp8.arguments import FP8
from devguard.fp8.gpu import require_fp8

X = torch.ones(4, 256)
A, B, As, Bs = operands(4, 130, 256, "cpu")
MATMUL = {"A": A, "B": B, "As": As, "Bs": Bs, "block_size": None}
OFFSETS = torch.tensor([1, 4], dtype=torch.int32)
EXPERTS = {"weights": B.expand(2, -1, -1), "weight_scales": Bs.expand(2, -1, -1)}
VALID = {
    fp8.fp8_linear: {"x": X, "weight": B, "weight_scale": Bs},
    fp8.fp8_grouped_linear: {"x": X, **EXPERTS, "offsets": OFFSETS},
    fp8.act_quant: {"x": X},
    fp8.triton_quantize_fp8_block: {"x": X},
    fp8.weight_dequant_block: {"x": B, "s": Bs},
    fp8.w8a8_block_fp8_matmul_triton: MATMUL,
    fp8.fp8_block_matmul: MATMUL,
}
ON_ANY_DEVICE = (fp8.fp8_linear, fp8.fp8_grouped_linear, fp8.weight_dequant_block)
MATMUL_MISTAKES = [
    ("A", A.float(), TypeError),
    ("A", torch.empty((), dtype=FP8), ValueError),
    ("B", B.float(), TypeError),
    ("B", B[None], ValueError),
    ("B", B[:, :128], ValueError),
    ("B", B.to("meta"), ValueError),
    ("As", As.T, ValueError),
    ("As", As.int(), TypeError),
    ("As", As.to("meta"), ValueError),
    ("Bs", Bs[:1], ValueError),
    ("Bs", None, TypeError),
    ("Bs", Bs.to("meta"), ValueError),
    ("block_size", 128, ValueError),
    ("block_size", [128], ValueError),
    ("block_size", [128, 0], ValueError),
    ("output_dtype", torch.int32, TypeError),
]
LAYER_MISTAKES = [
    ("x", [1.0], TypeError),
    ("x", A, TypeError),
    ("x", X[0, 0], ValueError),
    ("weight", None, TypeError),
    ("weight", B.float(), TypeError),
    ("weight", B[None], ValueError),
    ("weight", B[:, :128], ValueError),
    ("weight", B.to("meta"), ValueError),
    ("weight_scale", 1.0, TypeError),
    ("weight_scale", Bs.int(), TypeError),
    ("weight_scale", Bs[:1], ValueError),
    ("weight_scale", Bs[:, :1], ValueError),
    ("weight_scale", Bs[None], ValueError),
    ("weight_scale", torch.ones(256), ValueError),
    ("weight_scale", Bs.to("meta"), ValueError),
    ("bias", 0.0, TypeError),
    ("bias", torch.ones(130).int(), TypeError),
    ("bias", torch.ones(129), ValueError),
    ("bias", torch.ones(1, 130), ValueError),
    ("bias", torch.ones(130, device="meta"), ValueError),
    ("block_size", 128, ValueError),
    ("block_size", [128, 0], ValueError),
]
GROUPED_MISTAKES = [
    ("x", X[None], ValueError),
    ("weights", B, ValueError),
    ("weights", EXPERTS["weights"][..., :128], ValueError),
    ("weight_scales", Bs, ValueError),
    ("weight_scales", Bs[None], ValueError),
    ("weight_scales", torch.ones(()), ValueError),
    ("offsets", None, TypeError),
    ("offsets", [1, 4], TypeError),
    ("offsets", OFFSETS.long(), TypeError),
    ("offsets", OFFSETS[:1], ValueError),
    ("offsets", OFFSETS[None], ValueError),
    ("offsets", OFFSETS.to("meta"), ValueError),
]
MISTAKES = [
    *[(fp8.fp8_linear, *mistake) for mistake in LAYER_MISTAKES],
    *[(fp8.fp8_grouped_linear, *mistake) for mistake in GROUPED_MISTAKES],
    (fp8.triton_quantize_fp8_block, "scale_ub", 1.0, TypeError),
    (fp8.triton_quantize_fp8_block, "scale_ub", torch.ones(2), ValueError),
    (fp8.triton_quantize_fp8_block, "scale_ub", torch.ones(1, device="meta"), ValueError),
    (fp8.act_quant, "x", [1.0], TypeError),
    (fp8.act_quant, "x", X.int(), TypeError),
    (fp8.act_quant, "x", X[0, 0], ValueError),
    (fp8.act_quant, "block_size", 0, ValueError),
    (fp8.act_quant, "block_size", 128.0, TypeError),
    (fp8.act_quant, "block_size", 2**17, ValueError),
    (fp8.triton_quantize_fp8_block, "x", X[None], ValueError),
    (fp8.triton_quantize_fp8_block, "block_m", 1024, ValueError),
    (fp8.triton_quantize_fp8_block, "block_k", -1, ValueError),
    (fp8.weight_dequant_block, "x", B[0], ValueError),
    (fp8.weight_dequant_block, "s", Bs[:, :1], ValueError),
    (fp8.weight_dequant_block, "s", Bs.to("meta"), ValueError),
    (fp8.weight_dequant_block, "block_size", 128.0, TypeError),
    (fp8.weight_dequant_block, "block_size", [128], ValueError),
    (fp8.weight_dequant_block, "block_size", [128, 0], ValueError),
    (fp8.weight_dequant_block, "s", Bs[None], ValueError),
    (fp8.weight_dequant_block, "dtype", FP8, TypeError),
    *[(fp8.w8a8_block_fp8_matmul_triton, *mistake) for mistake in MATMUL_MISTAKES],
    *[(fp8.fp8_block_matmul, *mistake) for mistake in MATMUL_MISTAKES],
]


@pytest.mark.parametrize(("function", "name", "value", "error"), MISTAKES)
def test_an_error_starts_with_the_argument_at_fault(function, name, value, error):
    with pytest.raises(error, match=rf"^{name}\b") as raised:
        function(**VALID[function] | {name: value})
    assert "must be on a CUDA" not in str(raised.value)


def test_a_mistake_is_refused_after_a_right_call_too():
    fp8.fp8_linear(X, B, Bs)
    with pytest.raises(ValueError, match=r"^bias"):
        fp8.fp8_linear(X, B, Bs, torch.ones(3))


def test_too_many_experts_are_refused():
    offsets = torch.zeros(4097, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"^weights must hold at most 4096 experts"):
        fp8.fp8_grouped_linear(X, B.expand(4097, -1, -1), Bs.expand(4097, -1, -1), offsets)


@pytest.mark.parametrize("function", [f for f in VALID if f not in ON_ANY_DEVICE])
def test_cpu_tensors_are_refused(function):
    with pytest.raises(ValueError, match=r"^[xA] must be on a CUDA or ROCm GPU, not on cpu"):
        function(**VALID[function])


def describe_gpu(monkeypatch, major, minor, hip=None, driver=CudaDriver):
    properties = SimpleNamespace(name="Some GPU", major=major, minor=minor, multi_processor_count=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(triton.runtime.driver, "_active", object.__new__(driver))
    return require_fp8("A", torch.device("cuda", 1))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6)])
def test_a_gpu_without_fp8_is_refused(monkeypatch, capability):
    with pytest.raises(ValueError, match=re.escape("A is on cuda:1 (Some GPU), which has no FP8")):
        describe_gpu(monkeypatch, *capability)


@pytest.mark.parametrize(
    ("gpu", "hopper"),
    [
        ((8, 9), False),
        ((9, 0), True),
        ((10, 0), False),
        ((9, 0, "7.0"), False),
        ((9, 0, None, object), False),
    ],
)
def test_only_hopper_takes_hoppers_paths(monkeypatch, gpu, hopper):
    assert describe_gpu(monkeypatch, *gpu).hopper is hopper
