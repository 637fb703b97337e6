"""Decides where a launch's guard can go: on its function, or round some statements."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from devguard.linter.checks.claims import Claim
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import ELSEWHERE, Ambient, Of
from devguard.linter.findings import Finding, Fix
from devguard.linter.fix.callers import HOLDER, Callers
from devguard.linter.fix.context import INLINE
from devguard.linter.fix.dependents import Dependents
from devguard.linter.fix.signs import is_annotated, may_be_missing
from devguard.linter.fix.tensors import Tensor, Tensors
from devguard.linter.semantic.values import open_frame
from devguard.linter.syntax.terms import Call, Param, Statement

Range = tuple[Statement, Statement]  # the first and the last of some siblings
_SIMPLE = frozenset(("Expr", "Assign", "AnnAssign", "AugAssign", "Return"))
_LOOPS = ("For", "While")
_MAX_LAUNCHES = 200  # the plan for each launch reads the whole function
_PATH_BACKENDS = {"ascend": "npu"}


class Block(NamedTuple):
    """Sibling statements to put in a `with`."""

    first: Statement
    last: Statement
    tensor: Tensor


def with_fix(analysis: Analysis, claim: Claim) -> Finding:
    """Every check pays for this, so it stops at the first proof and reads no caller."""
    finding, launch, stray = claim.finding, claim.launch, None
    if claim.made and isinstance(claim.made.term, Call):
        stray, frame = claim.made.term, claim.made.frame
        later = (each for each in analysis.launches(frame) if each.call.start > stray.start)
        launch = launch or next(later, None)
        launch = launch if launch and launch.frame is frame and frame.is_general else None
    if not launch or not (stray or finding.code == "DG001"):
        return finding
    if launch.launcher.is_deferred:
        return finding._replace(obstacle="it runs in another thread, which a guard does not reach")
    if len(analysis.launches(launch.frame)) > _MAX_LAUNCHES:
        return finding._replace(obstacle=f"its function has over {_MAX_LAUNCHES} launches")
    planner, backends = Planner(analysis, launch, stray), _backends(analysis, launch)
    blocks, obstacle = planner.blocks()
    takes_decorator = not (blocks and backends <= INLINE) and planner.takes_decorator()
    if blocks:
        name = blocks[0].tensor.name
        finding = finding._replace(help=finding.help.replace("tensor.device", f"{name}.device"))
    fix = Fix(launch.call.end, stray.end if stray else 0, backends, bool(blocks), takes_decorator)
    return finding._replace(fix=fix if blocks or takes_decorator else None, obstacle=obstacle)


def _backends(analysis: Analysis, launch: Launch) -> frozenset[str]:
    """A path such as `_ascend/ops.py` is taken at its word, which only makes a fix more general."""
    module, known = launch.frame.definition.module, analysis.frameworks.backends - {"mps"}
    inside = os.path.splitext(module.path.removeprefix(analysis.package.parent))[0].lower()
    words = {_PATH_BACKENDS.get(each, each) for each in inside.replace(os.sep, "_").split("_")}
    named = {each for each in known if each in words or module.mentions(f"torch_{each}")}
    return analysis.backends(launch.frame) | named


class Planner:
    def __init__(self, analysis: Analysis, launch: Launch, stray: Call | None) -> None:
        self.launch, self._analysis = launch, analysis
        self._tensors = Tensors(analysis, launch)
        self._dependents = Dependents(analysis, launch, stray)

    @classmethod
    def of(cls, analysis: Analysis, finding: Finding, fix: Fix) -> Planner:
        function = finding.function
        module = analysis.package.module(function.path)
        frame = open_frame(module.definitions(function.unit)[function.scope])
        launch = next(each for each in analysis.launches(frame) if each.call.end == fix.launch)
        strays = (each for each in frame.scope.calls if each.end == fix.made)
        return cls(analysis, launch, next(strays, None))

    def takes_decorator(self) -> bool:
        """Whether `@guarded` on the function would select the launch's device, and do no harm."""
        analysis, launch, frame = self._analysis, self.launch, self.launch.frame
        scope = frame.scope
        if scope.kind != "def" or scope.yields or scope.is_async or not self._dependents.to_cover:
            return False
        unmet = [need for need in analysis.needs(launch) if not analysis.is_met(need, frame)]
        return (
            all(need.current == Ambient(frame.definition.id) for need in unmet)
            and not self._dependents.would_change(scope.start, scope.end)
            # The tensors of a loop may each be on another device, which only a `with` follows.
            and not (self._tensors.change_in_a_loop() and self.blocks()[0])
            and not self._tensors.may_have_moved()
            and bool(self._arguments)
        )

    def has_gpu_argument(self, callers: Callers) -> bool:
        """Whether `@guarded` finds a GPU, whatever is passed. Reading callers is slow."""
        frame, found = self.launch.frame, [self._tensors.given(each) for each in self._arguments]
        if any(each.kind == "**" for each in self._arguments):
            return True
        known = {
            Of(frame.definition.id, param.name)
            for param, tensor in zip(self._arguments, found, strict=True)
            if tensor.proof.is_sure or is_annotated(self._analysis.evaluator, param, frame)
        }
        if len(known) > 1 or all(each <= known for each in self._analysis.tensors(self.launch)):
            return True
        return any(callers.doubts(each) <= {HOLDER} for each in found)

    @cached_property
    def _arguments(self) -> list[Param]:
        """Those that are tensors beside the launch's, with none before them that is elsewhere."""
        analysis, (call, frame, _) = self._analysis, self.launch
        owner, scope, apart = frame.definition.id, frame.scope, analysis.apart(frame)
        places = [
            devices
            for devices in analysis.tensors(self.launch)
            if any(
                each == ELSEWHERE or (type(each) is Of and each.owner == owner) for each in devices
            )
        ]
        # What another launch is given on the same path is on a GPU too.
        launches = (e for e in analysis.launches(frame) if set(e.call.path) <= set(call.path))
        others = [Tensors(analysis, each) for each in launches]
        found = []
        for param in scope.params:
            its = Of(owner, param.name)
            places = [p for p in places if apart.isdisjoint(frozenset((its, d)) for d in p)]
            if may_be_missing(param, scope, call.path) or evidence.is_number(param, scope):
                continue
            if places and any(each.comes_from(param) for each in others):
                found.append(param)
        return found

    def blocks(self, callers: Callers | None = None) -> tuple[list[Block], str]:
        """One block for the launch and what feeds it, or else one for each, or why neither.

        Without `callers` they only show that there is a fix, and are not the best.
        """
        call, calls = self.launch.call, self._dependents.to_cover
        if calls is None:
            return [], "its stream is chosen where no guard can cover it"
        if call in calls:
            if obstacle := _statement_obstacle(call):
                return [], obstacle
            others = self._analysis.launches(self.launch.frame)
            if sum(each.call.statement is call.statement for each in others) > 1:
                return [], "it shares its statement with another launch"
        statements = [*dict.fromkeys(each.statement for each in calls)]
        known = [each for each in statements if each]
        if len(known) == len(statements):
            for ranges in dict.fromkeys([(_covering(known),), tuple((s, s) for s in known)]):
                found = [self._best(each, callers) for each in ranges]
                if all(found):
                    return [each for each in found if each], ""
        if call.statement and self._block((call.statement, call.statement), callers):
            return [], "no guard can also cover the allocations, queries and streams that feed it"
        if callers:
            return [], "None, a host tensor or a wrapper can reach each of its tensors"
        return [], "no argument is provably a tensor on the caller's device"

    def _best(self, inner: Range, callers: Callers | None) -> Block | None:
        """Outside as many loops as it can be."""
        ranges = [inner, *((each, each) for each in ancestors(inner[0]) if each.kind in _LOOPS)]
        found = (self._block(each, callers) for each in (ranges[::-1] if callers else ranges))
        return next(filter(None, found), None)

    def _block(self, statements: Range, callers: Callers | None) -> Block | None:
        first, last = statements
        inside = first.block[first.block.index(first) : first.block.index(last) + 1]
        if first.shares_line or last.shares_line or any(each.suspends for each in inside):
            return None
        if self._has_own_switch(first, last):
            return None
        if self._dependents.would_change(first.start, last.end):
            return None
        found = self._tensors.at(first)
        if callers:
            ranked = sorted(found, key=lambda each: not each.proof.is_sure)
            found = (each for each in ranked if not callers.doubts(each))
        return next((Block(first, last, each) for each in found), None)

    def _has_own_switch(self, first: Statement, last: Statement) -> bool:
        """Whether a context in there would override the guard."""
        withs = self.launch.frame.scope.withs
        return any(first.start <= each.start < last.end for each in withs) and not all(
            isinstance(each.current.device, Ambient) for each in self._analysis.state(self.launch)
        )


def _statement_obstacle(call: Call) -> str:
    statement = call.statement
    if statement is None:
        return "it is in a lambda or a generator expression, which cannot hold a `with`"
    if statement.kind not in _SIMPLE:
        return "it is in the header of a statement"
    if call.is_nested:
        return "it is in a comprehension or a conditional expression, or after `and` or `or`"
    if statement.suspends:
        return "a guard must not be held across `yield` or `await`"
    return "it shares its line with another statement" if statement.shares_line else ""


def ancestors(statement: Statement) -> Iterator[Statement]:
    while statement.parent:
        yield (statement := statement.parent)


def _covering(statements: list[Statement]) -> Range:
    """The fewest siblings that hold them all."""
    lines = [[each, *ancestors(each)] for each in statements]
    for block in (each.block for each in lines[0]):
        members = [each for line in lines for each in line if each.block is block]
        if len(members) == len(lines):
            break
    members.sort(key=lambda each: each.start)
    return members[0], members[-1]
