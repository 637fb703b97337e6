"""Times the FP8 kernels one by one beside Unsloth, vLLM and cuBLAS on an H100, with their errors.

python benchmarks/fp8_kernels.py                                  the standard shapes
python benchmarks/fp8_kernels.py --rows 8 300 --weights 4096x4096   matmuls of your choice
"""

import argparse
import functools
from statistics import geometric_mean

import fp8_peers
import torch
from fp8_timing import (
    Calls,
    Contenders,
    begin,
    copies,
    eager_microseconds,
    graph_microseconds,
    header,
    normal,
    row,
)

from devguard import fp8
from devguard.fp8 import reference

ROWS = [1, 16, 128, 1024, 4096]
WEIGHTS = ["2112x7168", "24576x1536", "7168x16384", "4096x7168", "7168x2048"]
PEERS = ("Unsloth", "vLLM", "cuBLAS")
OURS = ("Triton", "fp8_block_matmul")


def operands(M: int, N: int, K: int) -> tuple[torch.Tensor, ...]:
    A, As = reference.quantize(normal(M, K), 1, 128)
    B, Bs = reference.quantize(normal(N, K), 128, 128)
    return A, B, As, Bs


def matmuls(M: int, N: int, K: int, dtype: torch.dtype = torch.bfloat16) -> dict:
    functions = {
        "Unsloth": fp8_peers.unsloth().w8a8_block_fp8_matmul_triton,
        "vLLM": fp8_peers.vllm().w8a8_triton_block_scaled_mm,
        "cuBLAS": fp8_peers.cublas,
        "Triton": fp8.w8a8_block_fp8_matmul_triton,
        "fp8_block_matmul": fp8.fp8_block_matmul,
    }
    if M % 4 or N % 16 or K % 512:  # cuBLAS refuses these, or misreads their scales
        del functions["cuBLAS"]
    options = {"block_size": [128, 128], "output_dtype": dtype}
    return {name: functools.partial(function, **options) for name, function in functions.items()}


def on(functions: dict, calls: Calls) -> Contenders:
    return {name: (function, calls) for name, function in functions.items()}


def report_conversions() -> None:
    unsloth = fp8_peers.unsloth()
    header("Function", "Shape", "µs", "TB/s", "Unsloth µs", "Speed-up", "Values that differ")
    for shape in [(4096, 7168), (7168, 16384)]:
        x = normal(*shape)
        y, s = reference.quantize(x, 128, 128)
        cases = [
            ("act_quant", [x], reference.quantize(x, 1, 128)),
            ("triton_quantize_fp8_block", [x], (y, s)),
            (
                "weight_dequant_block",
                [y, s],
                [reference.dequantize(y, s, 128, 128).float().bfloat16()],
            ),
        ]
        for name, inputs, expected in cases:
            contenders = {"ours": getattr(fp8, name)}
            if hasattr(unsloth, name):
                contenders["Unsloth"] = getattr(unsloth, name)
            times = graph_microseconds(on(contenders, copies(*inputs)))
            results = contenders["ours"](*inputs)
            results = results if isinstance(results, tuple) else [results]
            wrong = sum(
                int((a.float() != b.float()).sum()) for a, b in zip(results, expected, strict=True)
            )
            rate = sum(t.nbytes for t in (*inputs, *results)) / times["ours"] / 1e6
            peer = times.get("Unsloth")
            versus = (peer, f"{peer / times['ours']:.2f}x") if peer else ("", "")
            row(name, "{} x {}".format(*shape), times["ours"], f"{rate:.2f}", *versus, wrong)


def report_eager_calls() -> None:
    header("Small eager call", "µs", "Unsloth µs")
    A, B, As, Bs = operands(16, 256, 1024)
    cases = {
        "act_quant": [normal(16, 1024)],
        "weight_dequant_block": [B, Bs],
        "w8a8_block_fp8_matmul_triton": [A, B, As, Bs, [128, 128]],
    }
    for name, inputs in cases.items():
        contenders = {"ours": getattr(fp8, name), "Unsloth": getattr(fp8_peers.unsloth(), name)}
        row(name, *eager_microseconds(on(contenders, [inputs])).values())


def report_matmuls(shapes: list[tuple[int, int, int]]) -> None:
    header("M", "N", "K", *[f"{name} µs" for name in (*PEERS, *OURS)])
    table = []
    for shape in shapes:
        inputs, contenders = operands(*shape), matmuls(*shape)
        exact = reference.matmul(*inputs, 128, 128)
        for name, function in contenders.items():
            if not reference.relative_error(function(*inputs), exact) < 3e-3:
                raise SystemExit(f"{name} is wrong for {shape}")
        times = graph_microseconds(on(contenders, copies(*inputs)))
        row(*shape, *[times.get(name, "") for name in (*PEERS, *OURS)])
        table.append(times | {"Best peer": min(times[name] for name in PEERS if name in times)})
        torch.cuda.empty_cache()

    header("Geometric mean", "Shapes", "Speed over Unsloth's", "Worst time over the best peer's")
    for name in ("vLLM", "cuBLAS", "Best peer", *OURS):
        if taken := [times for times in table if name in times]:
            mean = geometric_mean(times["Unsloth"] / times[name] for times in taken)
            worst = max(times[name] / times["Best peer"] for times in taken)
            row(name, len(taken), f"{mean:.2f}x", f"{worst:.2f}")


def report_errors() -> None:
    header("Relative error against float64", "Output", *PEERS, *OURS)
    for shape in [(16, 4096, 7168), (4096, 4096, 7168)]:
        inputs = operands(*shape)
        exact = reference.matmul(*inputs, 128, 128)
        for dtype in (torch.float32, torch.bfloat16):
            results = (function(*inputs) for function in matmuls(*shape, dtype).values())
            errors = (f"{reference.relative_error(C, exact):.1e}" for C in results)
            row("{} x {} x {}".format(*shape), str(dtype).removeprefix("torch."), *errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, metavar="M")
    parser.add_argument("--weights", nargs="+", default=WEIGHTS, metavar="NxK")
    args = parser.parse_args()
    begin()
    if (args.rows, args.weights) == (ROWS, WEIGHTS):
        report_conversions()
        report_eager_calls()
        report_errors()
    report_matmuls([(M, *map(int, size.split("x"))) for M in args.rows for size in args.weights])


if __name__ == "__main__":
    main()
