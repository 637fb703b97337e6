"""Looks at what the package's own calls pass for a parameter that a guard would read."""

from collections.abc import Iterator

from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import HOST
from devguard.linter.devices.placement import devices_of
from devguard.linter.fix.signs import Signs, may_be_missing
from devguard.linter.fix.tensors import Tensor
from devguard.linter.semantic.evaluator import bare_param
from devguard.linter.semantic.uses import Follower, Use
from devguard.linter.semantic.values import Derived, Frame, Instance, Value, Written
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import Call, Const, Items, Param

# What a caller may pass in place of a tensor on the GPU. `@guarded` looks into a holder.
NONE, ON_HOST, HOLDER, OTHER = "None", "a host tensor beside others", "a holder", "no tensor"
_WRAPPERS = ("TensorDescriptor", "reinterpret", "namedtuple", "SimpleNamespace", "numpy")
_MAX_DEPTH = 6


class Callers:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._evaluator = analysis, analysis.evaluator
        self._calls: dict[Frame, list[Frame]] = {}
        self._known: dict[tuple[Param, Frame], set[str]] = {}

    def doubts(self, tensor: Tensor) -> set[str]:
        """What some caller passes that would make a guard on the variable raise, or do nothing."""
        proof = tensor.proof
        found = {each for source in proof.sources for each in self._passed(*source, _MAX_DEPTH)}
        return found & {ON_HOST} if proof.is_sure else found - {NONE} if tensor.is_read else found

    def hide(self, param: Param, frame: Frame) -> bool:
        """Whether some caller passes a value in which `@guarded` would find no GPU."""
        return bool(self._passed(param, frame, _MAX_DEPTH) - {HOLDER})

    def _runs(self, frame: Frame) -> list[Frame]:
        if frame not in self._calls:
            self._calls[frame] = [
                inner
                for use in Follower(self._evaluator).uses(frame)
                if isinstance(use, Use) and use.kind == "call" and isinstance(use.site, Call)
                for inner in self._evaluator.frames(use.site, use.frame)
                if inner.definition is frame.definition
            ]
        return self._calls[frame]

    def _passed(self, param: Param, frame: Frame, depth: int) -> set[str]:
        if (param, frame) not in self._known and depth:
            self._known[param, frame] = set()
            runs = self._runs(frame)
            self._known[param, frame] = {d for run in runs for d in self._in(param, run, depth)}
        return self._known.get((param, frame), set())

    def _in(self, param: Param, run: Frame, depth: int) -> Iterator[str]:
        given, call = run.arguments.get(param), run.call
        if not isinstance(given, Written) or call is None:
            return
        self._analysis.budget.renew()
        term, frame = given
        if self._is_on_host(given) and not all(map(self._is_off_gpus, run.arguments.values())):
            yield ON_HOST
        statement = call.statement if frame is run.caller else None
        signs = Signs(self._analysis, frame, statement)
        proof = signs.proof(term)
        found = {
            doubt
            for value in (() if proof and proof.is_sure else self._evaluator.values(term, frame))
            for doubt in self._of_value(value, call, depth)
        }
        is_present = terms.excludes_none(call.path, term) or signs.has_read(term)
        yield from found - {NONE} if is_present else found
        for source, home in proof.sources if proof and proof.is_sure else ():
            yield from self._passed(source, home, depth - 1) & {ON_HOST} if home.is_general else ()

    def _is_on_host(self, given: Written) -> bool:
        return HOST in devices_of(self._analysis.nearby.tensor(*given))

    def _is_off_gpus(self, given: Written | Value) -> bool:
        spots = self._analysis.nearby.tensor(*given) if isinstance(given, Written) else ()
        return devices_of(spots) <= {HOST}

    def _of_value(self, value: Value, call: Call, depth: int) -> Iterator[str]:
        if isinstance(value, Instance):
            bases = self._evaluator.classes.lineage(value.of)
            if not any(
                getattr(each, "name", "").endswith(("Tensor", "Parameter")) for each in bases
            ):
                yield HOLDER if self._evaluator.classes.attribute(value, "device") else OTHER
        elif isinstance(value, Derived):
            yield from [OTHER] * any(word in _WRAPPERS for word in value.name.split("."))
        elif not isinstance(value, Written):
            return
        elif isinstance(value.term, Const | Items):
            yield (
                NONE if value.term is terms.NONE else HOLDER if type(value.term) is Items else OTHER
            )
        elif isinstance(value.term, Param):
            param, home = bare_param(value), value.frame
            found = self._passed(param, home, depth - 1) if home.is_general else set()
            if param is not value.term:  # it has been tested
                found = found - {NONE}
            elif may_be_missing(param, home.scope, call.path):
                found = found | {NONE}
            yield from found
