"""Two kinds of memory: the inputs of an answer, for the cache, and a memo that survives cycles."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any

_MAX_DEPTH = 250
_ROUNDS = 2
_inputs: list[set[str]] = [set()]


def touch(name: str) -> None:
    """Notes that the answer being worked out depends on a file, or on a word of the index."""
    _inputs[-1].add(name)


def touch_all(names: Iterable[str]) -> None:
    _inputs[-1].update(names)


def with_inputs[Answer](
    work: Callable[[], Answer], is_apart: bool = False
) -> tuple[Answer, tuple[str, ...]]:
    """Unless `is_apart`, they are also inputs of the answer that this work is a part of."""
    _inputs.append(found := set[str]())
    try:
        return work(), tuple(found)
    finally:
        _inputs.pop()
        touch_all(() if is_apart else found)


class Search[Answer]:
    """Keeps what a lazy search has found so far, and the inputs that it has read."""

    def __init__(self, rest: Iterator[Answer]) -> None:
        self._rest, self._found, self._inputs = rest, list[Answer](), set[str]()

    def first(self, limit: int) -> tuple[Answer, ...]:
        wanted = max(limit - len(self._found), 0)
        more, inputs = with_inputs(lambda: [*islice(self._rest, wanted)])
        self._found += more
        self._inputs.update(inputs)
        touch_all(self._inputs)
        return tuple(self._found[:limit])


class Memo[Answer]:
    """For a function that may need its own answer, as the value of a loop's variable does."""

    def __init__(self, work: Callable[..., Answer], in_cycle: Answer, too_deep: Answer) -> None:
        self._work, self._in_cycle, self._too_deep = work, in_cycle, too_deep
        self._known: dict[Hashable, Answer] = {}
        self._partial: dict[Hashable, tuple[Answer, int]] = {}  # with the depth that it waits for
        self._depth = 0
        self._waits_for = _MAX_DEPTH

    def __call__(self, *key: Any) -> Answer:
        if key in self._known:
            return self._known[key]
        if key in self._partial:
            answer, depth = self._partial[key]
            self._waits_for = min(self._waits_for, depth)
            return answer
        depth, outer, size = self._depth, self._waits_for, len(self._partial)
        if depth == _MAX_DEPTH:
            return self._too_deep
        self._depth, answer = depth + 1, self._in_cycle
        for _ in range(_ROUNDS):  # if it needed its own answer, it goes round with that
            while len(self._partial) > size:
                self._partial.popitem()
            self._partial[key], self._waits_for = (answer, depth), _MAX_DEPTH
            answer, before = self._work(*key), answer
            if self._waits_for != depth or answer == before:
                break
        self._depth = depth
        if self._waits_for < depth:
            self._partial[key] = answer, self._waits_for
            self._waits_for = min(self._waits_for, outer)
        else:
            while len(self._partial) > size:
                self._partial.popitem()
            self._known[key], self._waits_for = answer, outer
        return answer
