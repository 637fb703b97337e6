"""Spreads work over the cores by forking.

A pool from `multiprocessing` takes as long to start as a small package takes to check, and would
leave this process idle. Here each process, this one too, starts on its own stretch of the items,
since neighbours share much of their work, and then helps with what is left.
"""

import gc
import mmap
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

_MAX_PROCESSES = 8
_ITEMS_PER_PROCESS = 4
_killed: list[int] = []  # reaped once they are gone, since waiting for that would take a while


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def processes(items: int) -> int:
    most = min(cores(), items // _ITEMS_PER_PROCESS, _MAX_PROCESSES)
    return max(most, 1) if hasattr(os, "fork") else 1


def share[Item, Made](
    items: Sequence[Item],
    task: Callable[[Item], Made],
    first: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Item, Made]]:
    """Each item with its result, in any order. This process runs `first` before it joins in."""
    if (count := processes(len(items))) == 1:
        first()
        yield from ((item, task(item)) for item in items)
        return
    taken = mmap.mmap(-1, len(items))  # shared; at worst two processes do the same item

    parent = os.getpid()

    def work(process: int) -> Iterator[tuple[int, Made]]:
        start = len(items) * process // count
        for number in (*range(start, len(items)), *reversed(range(start))):
            if process and os.getppid() != parent:  # it was killed
                return
            if not taken[number]:
                taken[number] = 1
                yield number, task(items[number])

    left, workers = set(range(len(items))), dict[int, BinaryIO]()
    try:
        with suppress(OSError):  # out of processes: go on with fewer
            workers.update(_fork(work(process)) for process in range(1, count))
        first()
        for results in (work(0), *map(_received, workers.values())):
            for number, made in results:
                if number in left:
                    left.remove(number)
                    yield items[number], made
        for number in sorted(left):  # a worker died
            yield items[number], task(items[number])
    finally:
        for pid, pipe in workers.items():
            pipe.close()
            os.kill(pid, signal.SIGKILL)
        _killed[:] = [pid for pid in (*_killed, *workers) if not os.waitpid(pid, os.WNOHANG)[0]]


def _fork(work: Iterator[object]) -> tuple[int, BinaryIO]:
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, open(reader, "rb")
    try:
        gc.freeze()  # a collection would copy every page that is shared with the parent
        os.close(reader)
        with open(writer, "wb") as pipe:
            pipe.write(pickle.dumps(list(work)))
    finally:
        os._exit(0)  # on any error, the parent does the work again and reports it


def _received[Made](pipe: BinaryIO) -> Iterator[tuple[int, Made]]:
    with suppress(EOFError, pickle.UnpicklingError):
        yield from pickle.loads(pipe.read())


def apart[Made](task: Callable[[], Made]) -> Made:
    """Runs the task in a process of its own, so that all its memory is given back at once."""
    if not hasattr(os, "fork"):
        return task()
    pid, pipe = _fork((number, task()) for number in range(1))
    with pipe:
        results: list[tuple[int, Made]] = list(_received(pipe))
    os.waitpid(pid, 0)
    return results[0][1] if results else task()
