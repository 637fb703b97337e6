"""Spreads work over the cores by forking.

A pool from `multiprocessing` takes as long to start as a small package takes to check, and would
leave this process idle. Here it does other work first, and then joins in.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")
_MAX_WORKERS = 7
_MAX_BATCHES = 256  # a batch's ticket is one byte
_ITEMS_PER_WORKER = 12


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def share(
    items: Sequence[Item],
    task: Callable[[Item], Made],
    first: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Item, Made]]:
    """Each item with its result, in any order. This process runs `first` before it joins in."""
    wanted = min(cores() - 1, len(items) // _ITEMS_PER_WORKER, _MAX_WORKERS)
    count = min(len(items), _MAX_BATCHES)
    left = {
        ticket: items[len(items) * ticket // count : len(items) * (ticket + 1) // count]
        for ticket in range(count)
    }
    tickets, writer = os.pipe()
    os.write(writer, bytes(left))
    os.close(writer)
    workers: dict[int, BinaryIO] = {}
    try:
        for _ in range(wanted if hasattr(os, "fork") else 0):
            workers.update([_fork(tickets, left, task)])
        first()
        while ticket := os.read(tickets, 1):
            yield from ((item, task(item)) for item in left.pop(ticket[0]))
        for results in workers.values():
            for number, made in _received(results):
                yield from zip(left.pop(number), made, strict=True)
        for batch in left.values():  # a worker died
            yield from ((item, task(item)) for item in batch)
    finally:
        os.close(tickets)
        for pid, results in workers.items():
            results.close()
            os.kill(pid, signal.SIGKILL)
            _finished.append(pid)
        _finished[:] = [pid for pid in _finished if not os.waitpid(pid, os.WNOHANG)[0]]


_finished: list[int] = []  # reaped when they are gone: waiting for that would take a while


def _fork(
    tickets: int, batches: dict[int, Sequence[Item]], task: Callable[[Item], Made]
) -> tuple[int, BinaryIO]:
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, open(reader, "rb")
    try:
        os.close(reader)
        done = []
        while ticket := os.read(tickets, 1):
            done.append((ticket[0], [task(item) for item in batches[ticket[0]]]))
        with open(writer, "wb") as results:
            pickle.dump(done, results)
    finally:
        os._exit(0)  # on any error, the parent does the work again and reports it


def _received(results: BinaryIO) -> list[tuple[int, list[Made]]]:
    try:
        return list(pickle.load(results))
    except (EOFError, pickle.UnpicklingError):
        return []
