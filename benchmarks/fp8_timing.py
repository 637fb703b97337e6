"""Clocks for the FP8 benchmark."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Contenders = dict[str, Callable[..., object]]


def graph_microseconds(contenders: Contenders, inputs: Sequence[torch.Tensor]) -> dict[str, float]:
    """Each function's time for one call, replayed from a CUDA graph.

    A graph takes turns among copies of the inputs that fill the L2 cache three times over, and
    gives each call its own output. Contenders run in shuffled order, because a hard-working one
    lowers the GPU's clock for the next.
    """
    cache = torch.cuda.get_device_properties().L2_cache_size
    count = min(max(3 * cache // sum(x.nbytes for x in inputs) + 1, 3), 256)
    copies = [[x.clone() for x in inputs] for _ in range(count)]
    calls = copies * (1 if count > 12 else 4)
    stream = torch.cuda.Stream()
    graphs, kept = {}, []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, function in contenders.items():
            function(*inputs)
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin()
            kept.append([function(*copy) for copy in calls])
            graphs[name].capture_end()
        samples = {name: [] for name in graphs}
        for seed in range(21):
            for name in random.Random(seed).sample(list(graphs), len(graphs)):
                samples[name].append(_replay_milliseconds(graphs[name]) * 1000 / len(calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def _replay_milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is submitted
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def eager_microseconds(contenders: Contenders, inputs: Sequence[torch.Tensor]) -> dict[str, float]:
    """Each function's wall time for one call, with inputs so small that the host is the limit."""
    calls = 500
    samples = {name: [] for name in contenders}
    for _ in range(7):
        for name, function in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                function(*inputs)
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
