"""Decides whether a claim can be fixed: by a decorator, by `with` blocks, or by either."""

import os
from collections.abc import Iterator

from devguard.linter.checks.claims import Claim
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import Ambient
from devguard.linter.findings import Block, Finding, Fix, Place
from devguard.linter.fix.decorators import takes_decorator
from devguard.linter.fix.dependents import Dependents
from devguard.linter.fix.tensors import Tensors
from devguard.linter.syntax.terms import Call, Statement

Range = tuple[Statement, Statement]  # the first and the last of some siblings
_SIMPLE = frozenset(("Expr", "Assign", "AnnAssign", "AugAssign", "Return"))
_LOOPS = ("For", "While")
_FOLDER_BACKENDS = {"ascend": "npu"}


def with_fix(analysis: Analysis, claim: Claim) -> Finding:
    finding, launch = claim.finding, claim.launch
    if not launch or not (claim.made or finding.code == "DG001"):
        return finding
    if launch.launcher.is_deferred:
        return finding._replace(obstacle="it runs in another thread, which a guard does not reach")
    analysis.budget.renew()
    planner = _Planner(analysis, launch)
    calls = planner.dependents.feeding(launch, claim.made)
    if calls is None:
        return finding._replace(obstacle="its stream is chosen where no guard can cover it")
    blocks, obstacle = planner.blocks(calls)
    can_decorate = takes_decorator(analysis, launch, planner.tensors, planner.dependents)
    # The tensors of a loop may each be on another device, which only a `with` follows.
    if blocks and planner.tensors.change_in_a_loop():
        can_decorate = False
    function = planner.place(launch.frame.scope.start, launch.call.end) if can_decorate else None
    fix = Fix(blocks, function, _backends(analysis, launch)) if blocks or function else None
    return finding._replace(fix=fix, obstacle=obstacle)


def _backends(analysis: Analysis, launch: Launch) -> frozenset[str]:
    """A folder such as `_ascend` is taken at its word, which can only make a fix more general."""
    inside = launch.frame.definition.module.folder.removeprefix(analysis.package.parent)
    words = {_FOLDER_BACKENDS.get(w, w) for w in inside.lower().replace(os.sep, "_").split("_")}
    return analysis.backends(launch.frame) | (words & analysis.frameworks.backends - {"mps"})


class _Planner:
    def __init__(self, analysis: Analysis, launch: Launch) -> None:
        self.tensors = Tensors(analysis, launch)
        self.dependents = Dependents(analysis, launch.frame)
        self._analysis, self._launch = analysis, launch

    def place(self, start: int, end: int) -> Place:
        definition = self._launch.frame.definition
        base = definition.module.units[definition.unit].start
        span = definition.module.source.span(base + start, base + end - 1)
        return Place(span[:2], span[2:4])

    def blocks(self, feeders: list[Call]) -> tuple[tuple[Block, ...], str]:
        """One block for the launch and what feeds it, or else one for each, or why neither."""
        call = self._launch.call
        if obstacle := _statement_obstacle(call) or self._sharing_obstacle(call):
            return (), obstacle
        statements = [*dict.fromkeys(each.statement for each in (call, *feeders))]
        known = [each for each in statements if each]
        if len(known) == len(statements):
            for ranges in ([_covering(known)], [(each, each) for each in known]):
                found = [self._best(each) for each in ranges]
                if all(found):
                    return tuple(filter(None, found)), ""
        if self._block((known[0], known[0])):
            return (), "no guard can also cover the allocations, queries and streams that feed it"
        return (), "no argument is provably a tensor on the caller's device"

    def _sharing_obstacle(self, call: Call) -> str:
        others = self._analysis.launches(self._launch.frame)
        is_shared = sum(each.call.statement is call.statement for each in others) > 1
        return "it shares its statement with another launch" if is_shared else ""

    def _best(self, inner: Range) -> Block | None:
        """Outside as many loops as it can be."""
        loops = [(each, each) for each in _ancestors(inner[0]) if each.kind in _LOOPS]
        return next(filter(None, map(self._block, [*reversed(loops), inner])), None)

    def _block(self, statements: Range) -> Block | None:
        first, last = statements
        inside = first.block[first.block.index(first) : first.block.index(last) + 1]
        if first.shares_line or last.shares_line or any(each.suspends for each in inside):
            return None
        if self._has_own_switch(first, last):
            return None
        if self.dependents.would_change(self._launch, first.start, last.end):
            return None
        tensors = self.tensors.at(first)
        start, end = self.place(first.start, first.end), self.place(last.start, last.end)
        return Block(start, end, tensors) if tensors else None

    def _has_own_switch(self, first: Statement, last: Statement) -> bool:
        """Whether a context in there would override the guard."""
        withs = self._launch.frame.scope.withs
        return any(first.start <= each.start < last.end for each in withs) and not all(
            isinstance(each.current.device, Ambient) for each in self._analysis.state(self._launch)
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


def _ancestors(statement: Statement) -> Iterator[Statement]:
    while statement.parent:
        yield (statement := statement.parent)


def _covering(statements: list[Statement]) -> Range:
    """The fewest siblings that hold them all."""
    lines = [[each, *_ancestors(each)] for each in statements]
    for block in (each.block for each in lines[0]):
        members = [each for line in lines for each in line if each.block is block]
        if len(members) == len(lines):
            break
    members.sort(key=lambda each: each.start)
    return members[0], members[-1]
