"""Clocks and tables for the FP8 benchmarks."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import triton

Calls = list[Sequence[torch.Tensor]]
# Each name's function, and the arguments of the calls that it takes turns among.
Contenders = dict[str, tuple[Callable[..., object], Calls]]


def copies(*inputs: torch.Tensor) -> Calls:
    """Enough copies of the inputs to fill the L2 cache three times over."""
    cache = torch.cuda.get_device_properties().L2_cache_size
    count = min(max(3 * cache // sum(x.nbytes for x in inputs) + 1, 6), 256)
    return [[x.clone() for x in inputs] for _ in range(count)]


def graph_microseconds(contenders: Contenders, apart: bool = False) -> dict[str, float]:
    """Each function's time for one call, replayed from a CUDA graph. Calls share no output.

    Contenders run in shuffled order, because a hard-working one lowers the GPU's clock for the
    next. With `apart`, a tiny torch kernel runs before each call, and counts towards its time.
    """
    stream, tiny = torch.cuda.Stream(), torch.zeros(1024, device="cuda")
    graphs, kept = {}, []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, (function, calls) in contenders.items():
            for inputs in calls:  # a different routing may compile a different kernel
                function(*inputs)
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin()
            for inputs in calls:
                if apart:
                    tiny.add_(1)
                kept.append(function(*inputs))
            graphs[name].capture_end()
        samples = {name: [] for name in graphs}
        for seed in range(15):
            for name in random.Random(seed).sample(list(graphs), len(graphs)):
                samples[name].append(_replay_milliseconds(graphs[name]))
    return {
        name: statistics.median(samples[name]) * 1000 / len(calls)
        for name, (_, calls) in contenders.items()
    }


def _replay_milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is submitted
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def eager_microseconds(contenders: Contenders, repeats: int = 300) -> dict[str, float]:
    """Each function's wall time for one call from Python, with the first of its arguments."""
    samples = {name: [] for name in contenders}
    for _ in range(7):
        for name, (function, (inputs, *_)) in contenders.items():
            start = time.perf_counter()
            for _ in range(repeats):
                function(*inputs)
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def begin() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
