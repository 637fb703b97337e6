"""A launch that is remembered still goes through Triton's own interface."""

import torch
import triton
from fp8_cases import assert_same
from triton.compiler import CompiledKernel

from devguard import fp8


def test_triton_fills_in_its_launchers_arguments(device, monkeypatch):
    x, seen = torch.randn(2, 128, device=device), []
    expected = fp8.act_quant(x)
    launch_metadata = CompiledKernel.launch_metadata

    def watched(kernel, *args):
        seen.append(kernel.name)
        return launch_metadata(kernel, *args)

    monkeypatch.setattr(CompiledKernel, "launch_metadata", watched)
    monkeypatch.setattr(triton.JITFunction, "run", None)  # the slow way is not taken again
    assert_same(fp8.act_quant(x)[0], expected[0])
    assert seen == ["_quantize_kernel"]
