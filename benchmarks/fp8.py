"""Times fp8_linear and fp8_grouped_linear beside Unsloth's layer, DeepGEMM and bfloat16 on an H100.

python benchmarks/fp8.py                                    the standard shapes
python benchmarks/fp8.py --rows 8 300 --weights 4096x4096   dense layers of your choice
"""

import argparse
import functools
import itertools
import random
from statistics import geometric_mean
from typing import NamedTuple

import fp8_peers
import torch
from fp8_timing import (
    Contenders,
    begin,
    copies,
    eager_microseconds,
    graph_microseconds,
    header,
    normal,
    row,
)
from torch.nn.functional import grouped_mm, linear

from devguard import fp8
from devguard.fp8 import reference

# Rows, and weights as N x K. The rules that choose a kernel were fitted to timings that include
# the first set, and to none of the second.
DENSE = {
    "tuned": (
        [1, 8, 32, 128, 512, 2048, 4096],
        ["1024x1024", "2112x7168", "4096x4096", "24576x1536", "5120x25600"],
    ),
    "fresh": (
        [1, 4, 10, 28, 96, 700, 1800, 3500],
        ["1280x3072", "2560x9728", "10240x5120", "19456x2560", "8192x12288"],
    ),
}


class Groups(NamedTuple):
    experts: int
    N: int
    K: int
    rows: int
    # Expert i is chosen in proportion to 1 / i ** skew. None gives all the same number of rows.
    skew: float | None


GROUPED = {
    "tuned": [
        Groups(128, 1536, 2048, rows, skew)
        for rows, skew in [(16384, None), (16384, 0), (16384, 0.8), (2048, 0), (256, 0), (8, 0)]
    ],
    "fresh": [
        Groups(72, 2048, 2560, rows, skew)
        for rows, skew in [(18432, None), (6000, 0), (9000, 0.8), (1000, 0), (64, 0), (6, 0)]
    ],
}
DEEP_GEMMS = {
    "DeepGEMM": functools.partial(fp8_peers.deep_gemm_layer, at_its_best=False),
    "DeepGEMM at its best": functools.partial(fp8_peers.deep_gemm_layer, at_its_best=True),
}
PEERS = ("Unsloth", *DEEP_GEMMS, "bfloat16")
SMALL_WEIGHT = 4 << 20

Shape = tuple[int, int, int]
Table = dict[Shape, dict[str, float]]


def shapes(rows: list[int], weights: list[str]) -> list[Shape]:
    sizes = [map(int, size.split("x")) for size in weights]
    return [(M, N, K) for N, K in sizes for M in rows]


def check(name: str, y: torch.Tensor, exact: torch.Tensor) -> None:
    # Quantising x costs about 0.027.
    if not reference.relative_error(y, exact.double()) < 0.04:
        raise SystemExit(f"{name} is wrong for a result of shape {tuple(y.shape)}")


def dense_contenders(M: int, N: int, K: int) -> Contenders:
    x, (weight, scales) = normal(M, K), fp8.triton_quantize_fp8_block(normal(N, K))
    wide = fp8.weight_dequant_block(weight, scales)
    calls = copies(x, weight, scales)
    functions = {"ours": fp8.fp8_linear, "Unsloth": fp8_peers.unsloth().fp8_linear, **DEEP_GEMMS}
    for name, function in functions.items():
        check(name, function(x, weight, scales), linear(x, wide))
    contenders = {name: (function, calls) for name, function in functions.items()}
    return contenders | {"bfloat16": (linear, copies(x, wide))}


def time_dense(title: str, shapes: list[Shape], apart: bool) -> Table:
    header(f"M ({title})", "N", "K", *[f"{name} µs" for name in ("ours", *PEERS)])
    table = {}
    for shape in shapes:
        table[shape] = graph_microseconds(dense_contenders(*shape), apart)
        row(*shape, *table[shape].values())
        torch.cuda.empty_cache()
    return table


def summarise(tables: dict[str, Table]) -> None:
    def mean(table: Table, peer: str, wanted=lambda M, N, K: True) -> str:
        ratios = [times[peer] / times["ours"] for shape, times in table.items() if wanted(*shape)]
        return f"{geometric_mean(ratios):.2f}" if ratios else ""

    def worst(table: Table, peer: str) -> str:
        ratio, shape = min((times[peer] / times["ours"], shape) for shape, times in table.items())
        return "{:.2f} ({} x {} x {})".format(ratio, *shape)

    lines = {
        "Unsloth's layer, up to 32 rows": (mean, "Unsloth", lambda M, N, K: M <= 32),
        "Unsloth's layer, more rows": (mean, "Unsloth", lambda M, N, K: M > 32),
        "DeepGEMM": (mean, "DeepGEMM"),
        "DeepGEMM, our worst shape": (worst, "DeepGEMM"),
        "DeepGEMM at its best": (mean, "DeepGEMM at its best"),
        "DeepGEMM at its best, our worst shape": (worst, "DeepGEMM at its best"),
        "bfloat16": (mean, "bfloat16"),
        "bfloat16, small weights": (mean, "bfloat16", lambda M, N, K: N * K <= SMALL_WEIGHT),
        "bfloat16, our worst shape": (worst, "bfloat16"),
    }
    header("Our speed over the peer's", *[f"{len(t)} {name} shapes" for name, t in tables.items()])
    for title, (measure, *arguments) in lines.items():
        row(title, *[measure(table, *arguments) for table in tables.values()])


def report_eager_calls() -> None:
    header("Eager, 4096 x 4096", *[f"{name} µs" for name in ("ours", *PEERS)], "Over Unsloth's")
    for M in (1, 32):
        times = eager_microseconds(dense_contenders(M, 4096, 4096))
        row(f"{M} rows", *times.values(), f"{times['Unsloth'] / times['ours']:.2f}")


def group_sizes(groups: Groups, seed: int) -> list[int]:
    if groups.skew is None:
        return [groups.rows // groups.experts] * groups.experts
    generator = random.Random(seed)
    experts = generator.sample(range(groups.experts), groups.experts)
    chances = [1 / rank**groups.skew for rank in range(1, groups.experts + 1)]
    chosen = generator.choices(experts, chances, k=groups.rows)
    return [chosen.count(expert) for expert in range(groups.experts)]


def grouped_contenders(groups: Groups) -> Contenders:
    """Every call has its own routing, so that a few rows' experts do not stay in the cache."""
    experts, N, K, rows, _ = groups
    weights, scales = fp8.triton_quantize_fp8_block(normal(experts * N, K))
    weights, scales = weights.view(experts, N, K), scales.view(experts, N // 128, K // 128)
    wide = fp8.weight_dequant_block(weights, scales)
    ours, padded, quantised, plain = [], [], [], []
    for seed in range(8):
        x, sizes = normal(rows, K), group_sizes(groups, seed)
        offsets = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device="cuda")
        # DeepGEMM wants each group padded to 128 rows. That is done for it, and not timed.
        owners = [i for expert, n in enumerate(sizes) for i in [expert] * n + [-1] * (-n % 128)]
        owners = torch.tensor(owners, dtype=torch.int32, device="cuda")
        spread = x.new_zeros(len(owners), K).index_put_([owners >= 0], x)
        A, As = fp8.act_quant(spread)
        ours.append((x, weights, scales, offsets))
        padded.append((spread, weights, scales, owners))
        quantised.append((A, As.T.contiguous().T, weights, scales, owners))
        plain.append((x, wide.mT, offsets))
    contenders = {
        "ours": (fp8.fp8_grouped_linear, ours),
        **{name: (function, padded) for name, function in DEEP_GEMMS.items()},
        "DeepGEMM, x already quantised": (fp8_peers.deep_gemm_matmul, quantised),
        "bfloat16": (lambda x, wide, offsets: grouped_mm(x, wide, offs=offsets), plain),
    }
    exact = grouped_mm(x, wide.mT, offs=offsets)
    for name, (function, calls) in contenders.items():
        y = function(*calls[-1])
        check(name, y if len(y) == rows else y[owners >= 0], exact)
    return contenders


def report_groups(apart: bool) -> None:
    peers = [*DEEP_GEMMS, "DeepGEMM, x already quantised", "bfloat16"]
    header(
        "Set",
        "Experts",
        "Rows",
        "Groups",
        "µs",
        *[f"Over {name}" for name in peers],
        "Eager, over DeepGEMM",
    )
    for title, cases in GROUPED.items():
        for groups in cases:
            contenders = grouped_contenders(groups)
            times = graph_microseconds(contenders, apart)
            eager = eager_microseconds(
                {name: contenders[name] for name in ("ours", "DeepGEMM")}, 20
            )
            ratios = [times[name] / times["ours"] for name in peers]
            ratios.append(eager["DeepGEMM"] / eager["ours"])
            kind = "equal" if groups.skew is None else "skewed" if groups.skew else "random"
            size = "{} of {} x {}".format(*groups)
            row(title, size, groups.rows, kind, times["ours"], *[f"{r:.2f}" for r in ratios])
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, metavar="M")
    parser.add_argument("--weights", nargs="+", metavar="NxK")
    parser.add_argument("--apart", action="store_true", help="run a torch kernel between calls")
    args = parser.parse_args()
    begin()
    sets = DENSE
    if args.rows or args.weights:
        rows, weights = DENSE["tuned"]
        sets = {"chosen": (args.rows or rows, args.weights or weights)}
    summarise({name: time_dense(name, shapes(*sizes), args.apart) for name, sizes in sets.items()})
    if sets is DENSE:
        report_eager_calls()
        report_groups(args.apart)


if __name__ == "__main__":
    main()
