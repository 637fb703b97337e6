"""Looks at what the package's own code puts into a variable that a guard would read."""

from collections.abc import Iterator
from functools import cache

from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import HOST
from devguard.linter.devices.placement import devices_of
from devguard.linter.fix.signs import Signs, may_be_missing
from devguard.linter.fix.tensors import Tensor
from devguard.linter.semantic.evaluator import bare_param
from devguard.linter.semantic.trails import Found, Trail, Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import OVER_BUDGET, Derived, Frame, Instance, Value, Written
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import Call, Const, Items, Param, Path, Term

# What may stand in place of a tensor on the GPU. `@guarded` looks into a holder.
NONE, NUMBER, ON_HOST, HOLDER, WRAPPER = range(5)
_WRAPPERS = {"TensorDescriptor", "reinterpret", "namedtuple", "SimpleNamespace", "numpy"}
_MAX_DEPTH = 6
_MAX_STEPS = 1000


class _NearFollower(Follower):
    """A function that is handed on and on counts as called by code that cannot be read."""

    steps = 0

    def follow(self, term: Term, frame: Frame, trail: Trail) -> Found:
        self.steps += 1
        self._evaluator.budget.renew()
        return super().follow(term, frame, trail) if self.steps <= _MAX_STEPS else iter(())


class Callers:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._evaluator = analysis, analysis.evaluator
        self._runs, self._passed = cache(self._runs_of), cache(self._passed_as)

    def doubts(self, tensor: Tensor) -> set[int]:
        """What may be in the variable that would make a guard on it raise, or do nothing."""
        found = {d for source in tensor.proof.sources for d in self._passed(source, _MAX_DEPTH)}
        if tensor.proof.is_sure:
            return found & {ON_HOST}
        return found - {NONE, NUMBER} if tensor.is_read else found

    def _runs_of(self, frame: Frame) -> list[Frame]:
        return [
            inner
            for use in _NearFollower(self._evaluator).uses(frame)
            if isinstance(use, Use) and use.kind == "call" and isinstance(use.site, Call)
            for inner in self._evaluator.frames(use.site, use.frame)
            if inner.definition is frame.definition
        ]

    def _passed_as(self, source: Written, depth: int) -> set[int]:
        term, frame = source
        if not depth or not frame.is_general:
            return set()
        if isinstance(term, Param):
            return {doubt for run in self._runs(frame) for doubt in self._in(term, run, depth)}
        self._analysis.budget.renew()
        is_on_host = HOST in devices_of(self._analysis.places([source])[0])
        return self._kinds(source, (), depth) | ({ON_HOST} if is_on_host else set())

    def _in(self, param: Param, run: Frame, depth: int) -> Iterator[int]:
        given, call = run.arguments.get(param), run.call
        if not isinstance(given, Written) or call is None:
            return
        self._analysis.budget.renew()
        nearby, (term, frame) = self._analysis.nearby, given
        if HOST in devices_of(nearby.tensor(*given)):
            others = (each for each in run.arguments.values() if isinstance(each, Written))
            yield from (ON_HOST for each in others if devices_of(nearby.tensor(*each)) - {HOST})
        signs = Signs(self._analysis, frame, call.statement if frame is run.caller else None)
        if (proof := signs.proof(term)) and proof.is_sure:
            yield from (d for s in proof.sources for d in self._passed(s, depth - 1) & {ON_HOST})
        elif terms.excludes_none(call.path, term) or signs.has_read(term):
            yield from self._kinds(given, call.path, depth) - {NONE}
        else:
            yield from self._kinds(given, call.path, depth)

    def _kinds(self, given: Written, path: Path, depth: int) -> set[int]:
        return {d for value in self._evaluator.values(*given) for d in self._of(value, path, depth)}

    def _of(self, value: Value, path: Path, depth: int) -> Iterator[int]:
        match value:
            case Instance():
                classes = self._evaluator.classes
                bases = (getattr(each, "name", "") for each in classes.lineage(value.of))
                if not any(each.endswith(("Tensor", "Parameter")) for each in bases):
                    yield HOLDER if classes.attribute(value, "device") else WRAPPER
            case _ if value is OVER_BUDGET:
                yield WRAPPER
            case Derived(name) if not _WRAPPERS.isdisjoint(name.split(".")):
                yield WRAPPER
            case Written(Const() as term):
                yield NONE if term is terms.NONE else NUMBER
            case Written(Items(kind)):
                yield HOLDER if kind in ("list", "tuple") else WRAPPER
            case Written(Param() as term, home):
                param = bare_param(value)
                found = self._passed(Written(param, home), depth - 1)
                if param is not term:  # it has been tested
                    yield from found - {NONE}
                else:
                    yield from found | (
                        {NONE} if may_be_missing(param, home.scope, path) else set()
                    )
