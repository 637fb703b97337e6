"""What may be current at a point of a function."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from devguard.linter.devices.model import Cause, Device, Devices
from devguard.linter.devices.streams import Stream
from devguard.linter.semantic.values import Value, Written


class Current(NamedTuple):
    device: Device
    cause: Cause | None = None
    among: Devices = frozenset()  # where the guard's own value may be, if it may be on several
    stream: Stream | None = None  # None for the caller's
    device_set_by: Written | None = None  # a call whose switch nothing is bound to undo
    stream_set_by: Written | None = None


class Saved(NamedTuple):
    """What leaving a context will do: put back `before`, or run `closer`."""

    key: Hashable
    before: Current | None
    closer: Value | Written | None = None


class Situation(NamedTuple):
    current: Current
    saved: tuple[Saved, ...] = ()
    facts: frozenset[tuple[Hashable, bool]] = frozenset()  # the branches taken to get here

    def change(self, **fields: object) -> Situation:
        return self._replace(current=self.current._replace(**fields))  # type: ignore[arg-type]

    def push(self, saved: Saved) -> Situation:
        """A loop may enter the same context again and again. The first entry is undone last."""
        is_known = any((s.key, s.closer) == (saved.key, saved.closer) for s in self.saved)
        return self if is_known else self._replace(saved=(*self.saved, saved))


State = tuple[Situation, ...]
_MAX_SITUATIONS = 48


def joined(*states: Iterable[Situation]) -> State:
    found = dict.fromkeys(each for state in states for each in state)
    if len(found) > _MAX_SITUATIONS:
        found = dict.fromkeys(each._replace(facts=frozenset()) for each in found)
    if len(found) > _MAX_SITUATIONS:  # contexts are then left as the first one leaves them
        return tuple({each.current.device: each for each in reversed(found)}.values())
    return tuple(found)
