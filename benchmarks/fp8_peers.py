"""The peers' block-FP8 functions, run from their released sources without installing them."""

import ast
import contextlib
import functools
import json
import logging
import os
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from peers import source
from triton.tools.tensor_descriptor import TensorDescriptor

UNSLOTH, VLLM = "unsloth==2026.10.9", "vllm==0.36.0"


def extract(path: Path, wanted: list[str], **given: object) -> SimpleNamespace:
    """Runs only the definitions in `path` that `wanted` needs. `given` replaces its imports."""
    module = ast.parse(path.read_text())
    definitions = {}
    for node in module.body:
        if isinstance(node, ast.FunctionDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            definitions[node.targets[0].id] = node
    needed, names = set(), list(wanted)
    while names:
        node = definitions.get(name := names.pop())
        if node and node not in needed and name not in given:
            needed.add(node)
            names += [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]
    module.body = [node for node in module.body if node in needed]
    scope = {"__name__": path.stem, "__file__": str(path), "torch": torch, "triton": triton}
    scope |= {"tl": tl, "os": os, "functools": functools, "logger": logging.getLogger(path.stem)}
    scope |= given
    exec(compile(module, str(path), "exec"), scope)
    return SimpleNamespace(**{name: scope[name] for name in wanted})


@functools.cache
def unsloth() -> SimpleNamespace:
    kernels = source(UNSLOTH) / "unsloth/kernels"
    indexing: dict[str, object] = {}
    exec((kernels / "indexing.py").read_text(), indexing)
    return extract(
        kernels / "fp8.py",
        ["act_quant", "weight_dequant_block", "w8a8_block_fp8_matmul_triton"],
        long_indexing=indexing["long_indexing"],
        nullcontext=contextlib.nullcontext,
        _TensorDescriptor=TensorDescriptor,
    )


@functools.cache
def vllm() -> SimpleNamespace:
    return extract(
        source(VLLM) / "vllm/model_executor/layers/quantization/utils/fp8_utils.py",
        ["w8a8_triton_block_scaled_mm"],
        Any=object,
        json=json,
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=lambda: False),
        get_device_name_as_file_name=lambda: torch.cuda.get_device_name().replace(" ", "_"),
        logger=SimpleNamespace(info=lambda *_: None, warning=lambda *_: None),
    )


def cublas(A, B, As, Bs, block_size, output_dtype):
    """cuBLAS wants A's scales column by column, so the conversion is part of the call."""
    return torch._scaled_mm(A, B.t(), As.t().contiguous().t(), Bs.t(), out_dtype=output_dtype)
