import re
from types import SimpleNamespace

import pytest
import torch
from fp8_cases import operands

from devguard import fp8
from devguard.fp8.arguments import FP8
from devguard.fp8.gpu import describe

X = torch.ones(4, 256)
A, B, As, Bs = operands(4, 130, 256, "cpu")
MATMUL = {"A": A, "B": B, "As": As, "Bs": Bs, "block_size": None}
VALID = {
    fp8.act_quant: {"x": X},
    fp8.triton_quantize_fp8_block: {"x": X},
    fp8.weight_dequant_block: {"x": B, "s": Bs},
    fp8.w8a8_block_fp8_matmul_triton: MATMUL,
    fp8.fp8_block_matmul: MATMUL,
}
MATMUL_MISTAKES = [
    ("A", A.float(), TypeError),
    ("A", torch.empty((), dtype=FP8), ValueError),
    ("B", B.to(torch.float8_e5m2), TypeError),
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
MISTAKES = [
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
    (fp8.weight_dequant_block, "block_size", [128, 128], TypeError),
    (fp8.weight_dequant_block, "dtype", FP8, TypeError),
    *[(fp8.w8a8_block_fp8_matmul_triton, *mistake) for mistake in MATMUL_MISTAKES],
    *[(fp8.fp8_block_matmul, *mistake) for mistake in MATMUL_MISTAKES],
]


@pytest.mark.parametrize(("function", "name", "value", "error"), MISTAKES)
def test_an_error_starts_with_the_argument_at_fault(function, name, value, error):
    with pytest.raises(error, match=rf"^{name}\b") as raised:
        function(**VALID[function] | {name: value})
    assert "must be on a CUDA" not in str(raised.value)


@pytest.mark.parametrize("function", VALID)
def test_cpu_tensors_are_refused(function):
    with pytest.raises(ValueError, match=r"^[xA] must be on a CUDA or ROCm GPU, not on cpu"):
        function(**VALID[function])


def describe_gpu(monkeypatch, major, minor, hip=None):
    properties = SimpleNamespace(name="Some GPU", major=major, minor=minor, multi_processor_count=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    return describe("A", torch.device("cuda", 1))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6)])
def test_a_gpu_without_fp8_is_refused(monkeypatch, capability):
    with pytest.raises(ValueError, match=re.escape("A is on cuda:1 (Some GPU), which has no FP8")):
        describe_gpu(monkeypatch, *capability)


@pytest.mark.parametrize(
    ("gpu", "hopper"),
    [((8, 9), False), ((9, 0), True), ((10, 0), False), ((9, 0, "7.0"), False)],
)
def test_only_hopper_takes_hoppers_paths(monkeypatch, gpu, hopper):
    assert describe_gpu(monkeypatch, *gpu).hopper is hopper
