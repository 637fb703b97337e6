"""The calls of a function whose effect depends on the current device, and so on a new guard."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product

from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import HOST, Ambient, is_given
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax.terms import NONE, Attr, Call, Choice, Name, Term, last_name, spelling

_READS = ("current-device", "current-stream", "default-stream", "new-stream", "device-queries")
_WARM_UPS = ("warmup", "_init_handles")
_HELPER_DEPTH = 2


class Dependents:
    def __init__(self, analysis: Analysis, frame: Frame) -> None:
        self._analysis, self._frame = analysis, frame
        self._words = analysis.frameworks.words(*filter(analysis.frameworks.names.get, _READS))

    def feeding(self, launch: Launch, made: Written | None) -> list[Call] | None:
        """What a guard on the launch must cover too. None if some of it is out of reach."""
        analysis, terms = self._analysis, _inputs(launch.call)
        streams = [
            each.read
            for each in analysis.streams(launch)
            if any(isinstance(device, Ambient) for device in each.devices)
        ]
        needed = [self._here(each) for each in (*streams, *filter(None, [made]))]
        if None in needed:
            return None
        found = {*needed, *self._strays(launch)}
        kernel = launch.launcher.kernel
        return [
            call
            for call in self._frame.scope.calls
            if call in found
            or (call in terms and self._reads_current(call, self._frame, _HELPER_DEPTH))
            or (
                isinstance(call.func, Attr)
                and call.func.name in _WARM_UPS
                and call.start < launch.call.start
                and (call in terms or spelling(call.func.base) == kernel)
            )
        ]

    def _here(self, made: Written | None) -> Term | None:
        """The call in this function during which that one is made."""
        chain = made.frame.chain() if made else []
        if not made or chain[0] is not self._frame:
            return None
        return chain[1].call if chain[1:] else made.term

    def _strays(self, launch: Launch) -> set[Term | None]:
        """The calls that make the launch's tensors on the current device."""
        spots = (spot for each in self._analysis.arguments(launch) for spot in each)
        return {self._here(spot.made) for spot in spots if isinstance(spot.device, Ambient)}

    def _reads_current(self, call: Call, frame: Frame, depth: int) -> bool:
        """A call such as `current_stream()`, or a helper that is given nothing and makes one."""
        if any(each is not NONE for each in call.arguments):
            return False
        evaluator = self._analysis.evaluator
        if last_name(call.func) in self._words:
            return not evaluator.roles(call.func, frame).isdisjoint(_READS)
        if not depth or not isinstance(call.func, Name):
            return False
        return any(
            self._reads_current(each, inner, depth - 1)
            for inner in evaluator.frames(call, frame)
            for each in inner.scope.calls
        )

    def would_change(self, launch: Launch, start: int, end: int) -> bool:
        """Whether the launch's guard, put round this stretch, would alter code that is right."""
        analysis, frame = self._analysis, self._frame
        trace = analysis.flow.trace(frame)
        ends = {each.current.device for each in (*trace.run.returned, *trace.run.raised)}
        leaky = frame.scope.withs if ends - {Ambient(frame.definition.id)} else []
        if any(
            start <= at < end for at in [c.start for c in trace.switches] + [w.start for w in leaky]
        ):
            return True  # leaving the guard would undo that switch
        others = [each for each in analysis.launches(frame) if start <= each.call.start < end]
        if not all(each == launch or self._shares_device(each, launch) for each in others):
            return True
        return any(
            start <= call.start < end
            or any(
                start <= each.start < end and call in _inputs(each) for each in frame.scope.calls
            )
            for call in self._own_device
        )

    def _shares_device(self, other: Launch, launch: Launch) -> bool:
        analysis, apart = self._analysis, self._analysis.apart(self._frame)
        if not any(isinstance(each.current.device, Ambient) for each in analysis.state(other)):
            return True  # it has a guard of its own
        ours, theirs = (
            [given for devices in analysis.tensors(each) if (given := [*filter(is_given, devices)])]
            for each in (launch, other)
        )
        # A launch's tensors are together, so one pair of them settles it.
        return any(apart.isdisjoint(map(frozenset, product(a, b))) for a in ours for b in theirs)

    @cached_property
    def _own_device(self) -> list[Call]:
        """The calls that use the current device for something other than a caller's launch."""
        found = list(self._on_current())
        for launch in self._analysis.launches(self._frame) if found else ():
            spots = [spot for each in self._analysis.arguments(launch) for spot in each]
            if any(is_given(spot.device) for spot in spots):
                inputs = _inputs(launch.call)
                found = [call for call in found if call not in inputs]
        return found

    def _on_current(self) -> Iterator[Call]:
        analysis, frame = self._analysis, self._frame
        words = analysis.frameworks.words("current-device")
        for call in frame.scope.calls:
            word = last_name(call.func)
            if (
                word in words
                or word in ("to", *analysis.frameworks.backends)
                or ("device" in call.keywords)
            ):
                spots = analysis.nearby.tensor(call, frame)
                devices = {each.device for each in spots} - {HOST}
                if devices and all(isinstance(each, Ambient) for each in devices):
                    yield call


def _inputs(call: Call) -> set[Term]:
    """All that the call is computed from, with the conditions that choose between values."""
    queue = list(call.parts())
    seen = set(queue)
    for term in queue:
        arms = term.arms if isinstance(term, Choice) else ()
        for part in (*term.parts(), *(test.term for path, _ in arms for test in path)):
            if part not in seen:
                seen.add(part)
                queue.append(part)
    return seen
