"""Runs Liger's operators under `assert_device_safe`, to cross-check the linter and its fixes.

    python benchmarks/liger_ops.py [--tree TREE] [--listing LIST.json] [--fixed FIXED_TREE ...]

A tree is a folder that holds `liger_kernel/`; the default is the 0.8.7 release. LIST.json is the
output of `devguard list --output-format json TREE`. FIXED_TREE is a copy after `devguard --fix`.
Operators whose module TREE lacks are left out. Exits 1 on any disagreement. Without a GPU the
devices are simulated and nothing is compiled.
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton
from peers import source

from devguard.testing import DeviceSafetyError, assert_device_safe, two_devices
from devguard.testing.frames import user_site

ROWS, WIDTH, VOCABULARY, EPS = 8, 64, 128, 1e-6
COMPILED = ("fails", "with breaks", "whole graph")  # from worst to best


def operators():
    """Each operator's module, class and arguments. Tensors from `leaf` get gradients."""
    torch.manual_seed(0)

    def leaf(*shape):
        return torch.randn(shape or (ROWS, WIDTH)).requires_grad_()

    def distribution():
        return torch.randn(ROWS, VOCABULARY).softmax(-1)

    def heads():
        return leaf(1, 2, 32, WIDTH)

    def angles(*batch):
        return torch.randn(*batch, 32, WIDTH)

    target = torch.randint(VOCABULARY, (ROWS,))
    p, q = distribution().requires_grad_(), distribution()
    log_p = p.detach().log().requires_grad_()
    head, teacher_head = leaf(VOCABULARY, WIDTH), leaf(VOCABULARY, WIDTH).detach()
    x, y, w, b = leaf(), leaf(), leaf(WIDTH), leaf(WIDTH)
    return {
        "attn_res.LigerAttnResFunction": (leaf(3, 1, ROWS, WIDTH), w, b, EPS),
        "cross_entropy.LigerCrossEntropyFunction": (leaf(ROWS, VOCABULARY), target, None),
        "dyt.LigerDyTFunction": (x, leaf(1), w, b),
        "fused_add_rms_norm.LigerFusedAddRMSNormFunction": (x, y, w, EPS),
        "fused_ce_tvd.LigerFusedCETVDFunction": (log_p, q.log(), target),
        "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction": (x, head, target),
        "fused_linear_jsd.LigerFusedLinearJSDFunction": (x, head, y.detach(), teacher_head),
        "geglu.LigerGELUMulFunction": (x, y),
        "group_norm.LigerGroupNormFunction": (leaf(2, 4, WIDTH), leaf(4), leaf(4), 4, 2, EPS),
        "jsd.LigerJSDFunction": (log_p, q.log()),
        "kl_div.LigerKLDivLossFunction": (log_p, q),
        "layer_norm.LigerLayerNormFunction": (x, w, b, EPS),
        "modulated_rms_norm.LigerModulatedRMSNormFunction": (x, w, y, leaf(), EPS),
        "poly_norm.LigerPolyNormFunction": (x, leaf(3), torch.tensor(0.5, requires_grad=True)),
        "qwen2vl_mrope.LigerQwen2VLMRopeFunction": (
            *(heads(), heads(), angles(3, 1), angles(3, 1)),
            [8, 12, 12],
        ),
        "relu_squared.LigerReLUSquaredFunction": (x,),
        "rms_norm.LigerRMSNormFunction": (x, w, EPS),
        "rope.LigerRopeFunction": (heads(), heads(), angles(1), angles(1)),
        "softmax.LigerSoftmaxFunction": (x,),
        "sparsemax.LigerSparsemaxFunction": (x, -1),
        "swiglu.LigerFusedGateUpSiLUMulFunction": (x,),
        "swiglu.LigerSiLUMulFunction": (x, y),
        "tvd.LigerTVDLossFunction": (p, q),
    }


@dataclass
class Result:
    verdict: str = "safe"
    flagged: tuple[str, int] | None = None
    forward_launches: set[tuple[str, int]] = field(default_factory=set)
    compiled: str = COMPILED[0]
    compile_error: str = ""
    numbers: dict[str, list] = field(
        default_factory=dict
    )  # outputs and gradients, by way of running


def inside_package(filename):
    return Path(filename).as_posix().rpartition("liger_kernel/")[2]


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def forward_and_backward(apply, *args):
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    # Several operators write into their inputs.
    outputs = apply(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = [output for output in outputs if output is not None and output.requires_grad]
    values = [output.detach().clone() for output in outputs]
    gradients = torch.autograd.grad(outputs, leaves, [value.cos() for value in values])
    return [tensor.detach().cpu().numpy() for tensor in (*values, *gradients)]


def on_gpu(name):
    return [arg.cuda() if isinstance(arg, torch.Tensor) else arg for arg in operators()[name]]


def note_launches(apply, sites):
    def noted(*args):
        run = triton.JITFunction.run

        def note(self, *args, **kwargs):
            filename, line, *_ = user_site()
            sites.add((inside_package(filename), line))
            return run(self, *args, **kwargs)

        triton.JITFunction.run = note
        try:
            return apply(*args)
        finally:
            triton.JITFunction.run = run

    return noted


def load(tree, name):
    sys.path.insert(0, str(tree))
    module_name, _, class_name = name.partition(".")
    with two_devices():  # so that Liger finds a GPU when it is imported
        module = importlib.import_module(f"liger_kernel.ops.{module_name}")
    for value in vars(module).values():
        if isinstance(value, triton.runtime.Autotuner):
            del value.configs[2:]  # compiling every candidate takes minutes
    return getattr(module, class_name)


def examine(tree, name, compile_too):
    warnings.simplefilter("ignore")
    logging.disable()  # Dynamo logs a page for each kernel that it cannot trace
    started, function = time.perf_counter(), load(tree, name)

    def apply(*args):
        return function.apply(*args)

    result, has_gpu = Result(), torch.cuda.is_available()
    try:
        with nullcontext() if has_gpu else two_devices():
            result.numbers["eager"] = forward_and_backward(apply, *on_gpu(name))
        noted = note_launches(apply, result.forward_launches)
        result.numbers["other"] = assert_device_safe(
            forward_and_backward, noted, *operators()[name]
        )
    except DeviceSafetyError as error:
        result.verdict, result.flagged = "flagged", (inside_package(error.filename), error.lineno)
    except Exception as error:
        result.verdict = summary(error)
    for level in reversed(COMPILED[1:]) if compile_too and has_gpu else ():
        torch.compiler.reset()
        try:
            compiled = torch.compile(apply, fullgraph=level == COMPILED[-1])
            result.numbers["compiled"] = forward_and_backward(compiled, *on_gpu(name))
        except Exception as error:
            result.compile_error = result.compile_error or summary(error)
        else:
            result.compiled = level
            break
    print(f"{time.perf_counter() - started:3.0f} s  {name} in {tree}", file=sys.stderr)
    return result


def examine_all(trees, jobs_at_once):
    """For each tree, each operator's result. A process can import only one of the trees."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    workers = max(1, jobs_at_once // len(trees))
    folder = Path(trees[0], "liger_kernel", "ops")
    names = [name for name in operators() if (folder / name).with_suffix(".py").exists()]
    if not names:
        sys.exit(f"{folder} has none of Liger's operators")
    with ExitStack() as stack:
        jobs = []
        for tree in trees:
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
            submit = stack.enter_context(pool).submit
            jobs.append({name: submit(examine, tree, name, len(trees) > 1) for name in names})
        return [{name: job.result() for name, job in of_tree.items()} for of_tree in jobs]


def same(first, second):
    try:
        # Not bit for bit, because some backward kernels add with atomics.
        torch.testing.assert_close(first, second)
    except (AssertionError, TypeError):
        return False
    return True


def against_listing(result, bad_sites):
    if result.flagged:
        return [] if result.flagged in bad_sites else ["the linter does not report this launch"]
    # Only forward: the linter also reports backward helpers that callers can reach directly.
    reported = sorted(result.forward_launches & bad_sites)
    return [f"the linter reports {filename}:{line}" for filename, line in reported]


def against_fixed(before, after):
    problems = [] if after.verdict == "safe" else [f"after the fix: {describe(after)}"]
    if COMPILED.index(after.compiled) < COMPILED.index(before.compiled):
        problems.append(f"compiles less well after the fix: {after.compile_error}")
    for way, numbers in after.numbers.items():
        earlier = before.numbers.get("eager" if way == "other" else way)
        if earlier is not None and not same(numbers, earlier):
            problems.append(f"outputs or gradients changed ({way})")
    return problems


def describe(result):
    return "flagged at {}:{}".format(*result.flagged) if result.flagged else result.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option in ("--tree", "--listing"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--fixed", type=Path, nargs="+", default=[])
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16))
    options = parser.parse_args()
    tree = options.tree or source("liger-kernel==0.8.7")
    listing = json.loads(options.listing.read_text()) if options.listing else []
    bad_sites = {
        (inside_package(launch["filename"]), launch["location"]["row"])
        for launch in listing
        if launch["verdict"] in ("unguarded", "wrong-guard")
    }
    results, *fixed = examine_all([tree, *options.fixed], options.jobs)
    troubled = 0
    for name, result in results.items():
        line = f"{name.partition('.')[2]:38}{describe(result):50}"
        problems = [] if result.verdict in ("safe", "flagged") else ["did not run"]
        if "other" in result.numbers and not same(result.numbers["other"], result.numbers["eager"]):
            problems.append("gives other numbers on the other device")
        if options.listing:
            problems += against_listing(result, bad_sites)
        for after in (of_tree[name] for of_tree in fixed):
            line += f"fixed: {after.verdict[:7]:9}"
            if torch.cuda.is_available():
                line += f"compile: {result.compiled} -> {after.compiled:13}"
            problems += against_fixed(result, after)
        print(line.rstrip(), *(f"    PROBLEM: {problem}" for problem in problems), sep="\n")
        troubled += bool(problems)
    flagged = sum(result.verdict == "flagged" for result in results.values())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{len(results)} operators on {device}: {flagged} flagged, {troubled} with problems")
    return 1 if troubled else 0


if __name__ == "__main__":
    sys.exit(main())
