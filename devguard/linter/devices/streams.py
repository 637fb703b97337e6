"""Which stream a value is."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.linter.devices.model import ELSEWHERE, Devices
from devguard.linter.devices.placement import Placement, devices_of
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.values import Derived, Frame, Written
from devguard.linter.syntax.terms import Attr, Call, Const, Param, Term


class Stream(NamedTuple):
    kind: str  # "current", "default", "new", "null", "none" for None, or "given" by other code
    devices: Devices
    read: Written | None = None  # the call that gave it


_KINDS = {"current-stream": "current", "default-stream": "default", "new-stream": "new"}
_HANDLES = ("cuda_stream", "ptr", "handle", "sycl_queue", "npu_stream", "native_handle")


class Streams:
    def __init__(self, evaluator: Evaluator, placement: Placement) -> None:
        self._evaluator, self._placement = evaluator, placement

    def of(self, term: Term, frame: Frame, depth: int = 6) -> Iterator[Stream]:
        for value in self._evaluator.values(term, frame):
            if not isinstance(value, Written | Derived) or not depth:
                yield Stream("given", frozenset([ELSEWHERE]))
                continue
            inner, home = value.term, value.frame
            roles = self._evaluator.frameworks.roles(value.name) if type(value) is Derived else ()
            kind = next((_KINDS[role] for role in roles if role in _KINDS), "")
            if isinstance(inner, Const):
                yield Stream("none" if inner.value is None else "null", frozenset())
            elif isinstance(inner, Attr) and inner.name in _HANDLES:
                yield from self.of(inner.base, home, depth - 1)
            elif isinstance(inner, Call) and "stream-handles" in roles and inner.arguments:
                yield from self.of(inner.arguments[0], home, depth - 1)
            elif isinstance(inner, Call) and kind:
                devices = devices_of(self._placement.tensor(inner, home))
                yield Stream(kind, devices, Written(inner, home))
            else:
                spots = (
                    self._placement.device(inner, home) if isinstance(inner, Param | Attr) else ()
                )
                yield Stream("given", devices_of(spots) or frozenset([ELSEWHERE]))
