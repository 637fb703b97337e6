"""Notes which files and index words each answer was worked out from.

That is what lets the cache keep an answer until one of them changes. A set of inputs is a bit mask
of their hashes: a collision only costs some needless work. Any memo of something that looks at
more than one file must be a `tracked` method, or a later hit would hide its inputs.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast
from zlib import crc32

Answer = TypeVar("Answer")
Method = TypeVar("Method", bound=Callable[..., Any])
_BITS = 4096
_MAX_DEPTH = 250
_MAX_RETRIES = 2_000  # in a dense knot of cycles, exact answers would take for ever
_NO_CYCLE = _MAX_DEPTH + 1

_inputs = 0
_depth = 0
_retries = 0
_cycle = _NO_CYCLE  # the depth of the outermost open question that was asked again


def bit(name: str) -> int:
    return 1 << crc32(name.encode(errors="replace")) % _BITS


def touch(mask: int) -> None:
    global _inputs
    _inputs = _inputs | mask if _inputs else mask


def with_inputs(work: Callable[[], Answer]) -> tuple[Answer, int]:
    global _inputs, _depth, _cycle, _retries
    _inputs, _depth, _cycle, _retries = 0, 0, _NO_CYCLE, 0
    return work(), _inputs


def tracked(in_cycle: object) -> Callable[[Method], Method]:
    """Memoises a method. A question that needs its own answer is given `in_cycle`."""

    def decorate(method: Method) -> Method:
        slot = f"_{method.__name__}_memo"

        @wraps(method)
        def recall(owner: Any, *args: Any) -> Any:
            global _inputs, _depth, _cycle, _retries
            memo = owner.__dict__.get(slot) or owner.__dict__.setdefault(slot, {})
            if known := memo.get(args):
                answer, mask, open_at = known
                if open_at:
                    _cycle = min(_cycle, open_at)
                elif mask:
                    _inputs = _inputs | mask if _inputs else mask
                return answer
            if _depth >= _MAX_DEPTH:
                return in_cycle
            outer, outer_cycle = _inputs, _cycle
            _inputs, _depth, _cycle = 0, _depth + 1, _NO_CYCLE
            memo[args] = in_cycle, 0, _depth
            answer = method(owner, *args)
            if _cycle < _depth and _retries < _MAX_RETRIES:
                del memo[args]  # a partial answer would make others depend on who asked first
                _retries += 1
                _cycle = min(_cycle, outer_cycle)
            else:
                memo[args], _cycle = (answer, _inputs, 0), outer_cycle
            _depth -= 1
            if outer:
                _inputs = _inputs | outer if _inputs else outer
            return answer

        return cast(Method, recall)

    return decorate
