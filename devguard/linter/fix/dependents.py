"""The calls of a function whose effect depends on the current device, and so on a new guard."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product

from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import HOST, Ambient, is_given
from devguard.linter.devices.placement import devices_of
from devguard.linter.devices.ways import closure
from devguard.linter.semantic.values import Frame, Written, name_of
from devguard.linter.syntax.terms import NONE, Attr, Call, Choice, Name, Term, last_name, spelling

_READS = ("current-device", "current-stream", "default-stream", "new-stream", "device-queries")
_WARM_UPS = ("warmup", "_init_handles")
_HELPER_DEPTH = 2


class Dependents:
    """`stray` is an allocation, a query or a stream read beside the launch that is reported."""

    def __init__(self, analysis: Analysis, launch: Launch, stray: Call | None) -> None:
        self._analysis, self._launch, self._frame = analysis, launch, launch.frame
        self._stray = stray

    @cached_property
    def to_cover(self) -> list[Call] | None:
        """The calls that a guard must cover. None if some are out of its reach."""
        analysis, launch, frame = self._analysis, self._launch, self._frame
        analysis.budget.renew()
        needed: set[Term | None] = {self._stray} if self._stray else set()
        if not self._stray or not all(analysis.is_met(n, frame) for n in analysis.needs(launch)):
            streams = (s for s in analysis.streams(launch) if Ambient in map(type, s.devices))
            needed |= {launch.call, *(self._here(each.read) for each in streams)}
            spots = (s for each in analysis.arguments(launch) for s in each)
            needed |= {self._here(s.made) for s in spots if type(s.device) is Ambient} - {None}
        if None in needed:
            return None
        inputs = _inputs(*filter(None, needed))
        return [
            call
            for call in frame.scope.calls
            if call in needed
            or (call in inputs and self._uses_current(call, frame, _HELPER_DEPTH))
            or (call.start < launch.call.start and self._prepares(call, inputs))
        ]

    def _here(self, made: Written | None) -> Term | None:
        """The call in this function during which that one is made."""
        chain = made.frame.chain() if made else []
        if not made or chain[0] is not self._frame:
            return None
        return chain[1].call if chain[1:] else made.term

    def _prepares(self, call: Call, inputs: set[Term]) -> bool:
        """It loads the kernel, or exports a tensor to compile it with."""
        analysis, func = self._analysis, call.func
        if isinstance(func, Attr) and func.name in _WARM_UPS:
            is_ours = call in inputs or spelling(func.base) == self._launch.launcher.kernel
        else:
            is_ours = bool(analysis.called(call, self._frame, "exporters"))
        return is_ours and Ambient in map(type, analysis.flow.current(call, self._frame))

    def _uses_current(self, call: Call, frame: Frame, depth: int) -> bool:
        """As `current_stream()` does, all that CuPy and Numba do, and a helper that calls these."""
        evaluator, words = self._analysis.evaluator, self._analysis.frameworks.words
        is_bare = all(each is NONE for each in call.arguments)
        if self._analysis.called(call, frame, "exporters", *(_READS if is_bare else ())):
            return True
        launcher = self._launch.launcher
        is_triton = launcher.is_on_grid and _package(launcher.maker) not in words("array-packages")
        origins = () if is_triton else map(name_of, evaluator.values(call.func, frame))
        if any(_package(each) in words("array-packages") for each in origins):
            return True
        is_read = depth and isinstance(call.func, Name) and (is_bare or not is_triton)
        return any(
            self._uses_current(each, inner, depth - 1)
            for inner in (evaluator.frames(call, frame) if is_read else ())
            for each in inner.scope.calls
        )

    def would_change(self, start: int, end: int) -> bool:
        """Whether the launch's guard, put round this stretch, would alter code that is right."""
        analysis, frame = self._analysis, self._frame
        trace = analysis.flow.trace(frame)
        ends = {each.current.device for each in (*trace.run.returned, *trace.run.raised)}
        leaks = [each.start for each in frame.scope.withs if ends - {Ambient(frame.definition.id)}]
        if any(start <= at < end for at in (*leaks, *(each.start for each in trace.switches))):
            return True  # leaving the guard would undo that switch
        inside = {each for each in frame.scope.calls if start <= each.start < end}
        if not all(self._shares_device(e) for e in analysis.launches(frame) if e.call in inside):
            return True
        return bool(self._own_device) and not self._own_device.isdisjoint(_inputs(*inside))

    def _shares_device(self, other: Launch) -> bool:
        analysis, apart = self._analysis, self._analysis.apart(self._frame)
        is_guarded = all(type(each.current.device) is not Ambient for each in analysis.state(other))
        if is_guarded or other == self._launch:
            return True
        ours, theirs = (
            [given for devices in analysis.tensors(each) if (given := [*filter(is_given, devices)])]
            for each in (self._launch, other)
        )
        # A launch's tensors are together, so one pair of them settles it.
        return any(apart.isdisjoint(map(frozenset, product(a, b))) for a in ours for b in theirs)

    @cached_property
    def _own_device(self) -> set[Term]:
        """The calls that use the current device for something other than the caller's tensors."""
        analysis, found = self._analysis, set[Term](self._on_current())
        for launch in analysis.launches(self._frame) if found else ():
            if any(is_given(s.device) for each in analysis.arguments(launch) for s in each):
                found -= _inputs(launch.call)
        return found - _inputs(self._stray) if self._stray else found

    def _on_current(self) -> Iterator[Call]:
        analysis, frame = self._analysis, self._frame
        words = {"to", *analysis.frameworks.words("current-device"), *analysis.frameworks.backends}
        for call in frame.scope.calls:
            if last_name(call.func) in words or "device" in call.keywords:
                devices = devices_of(analysis.nearby.tensor(call, frame)) - {HOST}
                if devices and all(isinstance(each, Ambient) for each in devices):
                    yield call


def _package(dotted: str) -> str:
    return dotted.partition(".")[0]


def _inputs(*terms: Term) -> set[Term]:
    """They and all that they are computed from, with the conditions that choose between values."""

    def parts(term: Term) -> list[Term]:
        arms = term.arms if isinstance(term, Choice) else ()
        return [*term.parts(), *(test.term for path, _ in arms for test in path)]

    return set(closure(list(terms), parts))
