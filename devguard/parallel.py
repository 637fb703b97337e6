"""Spreads work over the cores. This process takes a share, and keeps what it makes unpickled."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")
_MAX_WORKERS = 7
_task: Callable[[Any], Any]  # inherited by the forked workers


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def share(
    items: Sequence[Item], here: Callable[[Item], Made], there: Callable[[Item], Made]
) -> Iterator[Made]:
    """Each item's result, in any order: from `here` in this process, or from `there` in another."""
    global _task
    workers = min(cores() - 1, len(items) // 16, _MAX_WORKERS)
    if not workers or not hasattr(os, "fork"):
        yield from map(here, items)
        return
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    _task, count = there, min(len(items) // 3, 48 * (workers + 1))
    batches = [items[start::count] for start in range(count)]
    pool = ProcessPoolExecutor(
        workers, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    )
    try:
        futures = [pool.submit(_run, batch) for batch in batches]
        # The workers start from the front, and this process from the back.
        for batch, future in zip(reversed(batches), reversed(futures), strict=True):
            try:
                yield from map(here, batch) if future.cancel() else future.result()
            except BrokenExecutor:
                yield from map(here, batch)
    finally:
        pool.shutdown(cancel_futures=True)


def _run(batch: Sequence[Any]) -> list[Any]:
    return [_task(item) for item in batch]
