"""Unsloth's own code calling ours. It needs `python benchmarks/peers.py unsloth==2026.10.9`."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from fp8_cases import ROOT, assert_layer, assert_same, run_from_docs, varied, weights

import devguard
from devguard import fp8
from devguard.fp8 import reference
from devguard.testing import two_devices

KERNELS = ROOT / ".peers/unsloth-2026.10.9/unsloth/kernels"
pytestmark = pytest.mark.skipif(not KERNELS.exists(), reason="needs Unsloth's sources")


@pytest.fixture
def device():
    torch.manual_seed(0)
    with two_devices() as devices:
        yield devices.other


@pytest.fixture
def unsloth(device, monkeypatch):
    """Its FP8 module, and `matmul_lora` from a module that imports too much to run whole."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    peers = importlib.import_module("fp8_peers")
    kernels = peers.unsloth.__wrapped__()
    kernels.FP8Linear = type("FP8Linear", (torch.nn.Module,), {})
    unused = type("Unused", (), {})
    utils = peers.extract(
        KERNELS / "utils.py",
        ["matmul_lora"],
        Float8Tensor=unused,
        fast_dequantize=None,
        _int4_matmul=None,
        _is_packed_state=None,
    )
    package = SimpleNamespace(fp8=kernels, utils=utils)
    monkeypatch.setitem(sys.modules, "unsloth.kernels", package)
    return package


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("rows", "block"), [(2, 128), (40, 128), (40, 64)])
def test_its_layer_with_only_the_imports_changed(unsloth, device, rows, block, dtype):
    for name in fp8.__all__:
        if hasattr(unsloth.fp8, name) and name != "fp8_linear":
            setattr(unsloth.fp8, name, getattr(fp8, name))
    unsloth.fp8._fp8_triton_device_context = devguard._fp8_triton_device_context
    x, (w, s) = varied(rows, 256, device).bfloat16(), weights(128, 256, device, block, block)
    w, s.block_size = w.float().to(dtype), [block, block]
    wide = reference.dequantize(w, s, block, block)
    y = unsloth.fp8.fp8_linear(x.requires_grad_(), w, s)
    y.backward(y.detach())
    assert_layer(y, x, wide, run=block)
    assert_layer(x.grad, y.detach(), wide.T, run=None)
    # This takes Unsloth's own kernel for few rows, inside our guard.
    decoded = unsloth.fp8.fp8_block_gemv(x[:1].detach(), w, s)
    assert reference.relative_error(decoded, x[:1].detach().double() @ wide.T) < 0.01


@pytest.mark.parametrize("block", [(128, 128), (1, 256), (256, 256), (32, 64)], ids=str)
def test_the_example_in_the_docs(unsloth, device, block):
    run_from_docs("In Unsloth")
    x, (w, s) = varied(3, 256, device), weights(256, 256, device, *block)
    wide, run = reference.dequantize(w, s, *block), min(block[1], 128)
    layer = unsloth.fp8.FP8Linear()
    layer.weight, layer.weight_scale_inv = w, s
    if block == (32, 64):
        layer.block_size = s.block_size = list(block)
    assert_layer(layer(x), x, wide, run=run)
    assert_same(unsloth.utils.matmul_lora(x, w, s, None, None, None), layer(x))
    assert_layer(unsloth.utils.matmul_lora(x, w.t(), s, None, None, None), x, wide.T, run=None)
