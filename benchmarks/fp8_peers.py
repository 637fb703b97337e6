"""The peers' block-FP8 functions, run from their released sources without installing them."""

import ast
import builtins
import functools
import importlib
import json
import logging
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl
from packaging.version import Version
from peers import package, source

from devguard.fp8 import act_quant
from devguard.fp8.gpu import describe
from devguard.fp8.layer import prepare
from devguard.fp8.matmul.problem import Problem, Way

UNSLOTH, VLLM = "unsloth==2026.10.9", "vllm==0.36.0"


def extract(path: Path, wanted: list[str], **given: object) -> ModuleType:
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
    extracted = ModuleType(path.stem)
    scope = vars(extracted)
    scope |= {"__file__": str(path), "torch": torch, "triton": triton}
    scope |= {"tl": tl, "os": os, "functools": functools, "logger": logging.getLogger(path.stem)}
    scope |= given
    exec(compile(module, str(path), "exec"), scope)
    return extracted


@functools.cache
def unsloth() -> ModuleType:
    """Its whole FP8 module, which picks its kernels as it does without torchao and FBGEMM."""
    kernels = source(UNSLOTH) / "unsloth/kernels"
    imports = {
        "unsloth_zoo.utils": SimpleNamespace(Version=Version),
        "unsloth_zoo.log": SimpleNamespace(logger=logging.getLogger("unsloth")),
        "unsloth_zoo.temporary_patches.common": SimpleNamespace(torch_compile=lambda f: f),
        "indexing": SimpleNamespace(**runpy.run_path(str(kernels / "indexing.py"))),
        # Unsloth would patch these layers.
        "transformers.integrations.finegrained_fp8": None,
        "transformers.integrations.fbgemm_fp8": None,
    }

    def importing(name, *rest):
        return imports[name] if name in imports else __import__(name, *rest)

    module = ModuleType("unsloth_fp8")
    module.__builtins__ = vars(builtins) | {"__import__": importing}
    exec(compile((kernels / "fp8.py").read_text(), kernels / "fp8.py", "exec"), vars(module))
    return module


@functools.cache
def deep_gemm() -> ModuleType:
    """The build in vLLM's wheel. It needs CUDA 13, and compiles its kernels with nvcc."""
    sys.path.append(str(package(VLLM, "vllm/third_party/deep_gemm").parent))
    return importlib.import_module("deep_gemm")


@functools.cache
def vllm() -> ModuleType:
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


def deep_gemm_layer(x, weight, scales, expert_of_row=None, *, at_its_best):
    """DeepGEMM behind `act_quant`, or with all that we can do for it.

    That is the layer's own quantiser, whose scales it need not transpose, and programmatic
    dependent launch, which is off unless asked for.
    """
    M, K = x.shape
    deep_gemm().set_pdl(at_its_best)
    if at_its_best:
        problem, quantize = _quantizer(M, K)
        A, As, _ = quantize(x, weight, scales, None)
        a = A.view(M, K), As.as_strided((M, problem.blocks), problem.a_scale_strides)
    else:
        a = act_quant(x)
    return deep_gemm_matmul(*a, weight, scales, expert_of_row)


def deep_gemm_matmul(A, As, weight, scales, expert_of_row):
    y = A.new_empty(len(A), weight.shape[-2], dtype=torch.bfloat16)
    if expert_of_row is None:
        deep_gemm().fp8_gemm_nt((A, As), (weight, scales), y)
    else:
        deep_gemm().m_grouped_fp8_gemm_nt_contiguous((A, As), (weight, scales), y, expert_of_row)
    return y


@functools.cache
def _quantizer(M, K):
    problem = Problem(M, 1, K, 128, 128, prepared=True)
    return problem, prepare.plan_operands(problem, describe(torch.device("cuda")), Way(None))
