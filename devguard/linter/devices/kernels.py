"""Follows each kernel from where it is made to the calls that launch it, in any file."""

from collections.abc import Iterator

from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import Launcher
from devguard.linter.semantic.trails import CALL, Trail, Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import Derived, Frame, maker_of, name_of
from devguard.linter.syntax.terms import Attr, Call, Import, Index, Name, bare, last_name

MAKERS = ("grid-kernels", "callable-kernels", "kernel-builders", "host-functions")
_BUDGET = 1000  # a kernel is kept near where it is launched
Site = tuple[str, int, int]  # the path, the unit, and the end of the call


def launch_sites(analysis: Analysis, frame: Frame) -> Iterator[tuple[Site, Launcher]]:
    """For the kernels that are made or imported in this scope."""
    for source, route in _sources(analysis, frame):
        analysis.budget.renew()
        for use in Follower(analysis.evaluator, budget=_BUDGET).follow(source, frame, Trail(route)):
            if not isinstance(use, Use) or not isinstance(use.site, Call):
                continue
            if launcher := _launcher(analysis, use, use.site):
                where = use.frame.definition
                yield (where.module.path, where.unit, use.site.end), launcher


def _launcher(analysis: Analysis, use: Use, call: Call) -> Launcher | None:
    if use.kind == "call":
        return analysis.finder.launcher(call, use.frame)
    if use.term and isinstance(bare(use.term), Index):  # as in `pool.submit(kernel[grid], x)`
        for each in analysis.evaluator.values(use.term, use.frame):
            if isinstance(each, Derived) and isinstance(each.term, Index):
                found = analysis.finder.on_grid(each, None, use.frame)
                return found and found._replace(is_deferred=True)
    return None


def _sources(
    analysis: Analysis, frame: Frame
) -> Iterator[tuple[Call | Name | Attr | Import, tuple[str, ...]]]:
    frameworks, evaluator = analysis.frameworks, analysis.evaluator
    words = frameworks.words(*MAKERS)
    for call in frame.scope.calls:
        head = call.func.func if isinstance(call.func, Call) else call.func
        is_aliased = call.is_decorator and isinstance(head, Name)
        if (last_name(head) in words or is_aliased) and call.arguments:
            values = evaluator.values(call, frame)
            roles = frozenset().union(*(frameworks.roles(maker_of(each)) for each in values))
            if not roles.isdisjoint(MAKERS):
                yield call, (CALL,)
            if "kernel-builders" in roles:
                yield call, (CALL, CALL)
    for word in frameworks.words("launchers") & frame.scope.named.keys():
        for term in frame.scope.named[word]:
            assert isinstance(term, Name | Attr | Import)
            if any(
                "launchers" in frameworks.roles(name_of(v)) for v in evaluator.values(term, frame)
            ):
                yield term, (CALL,)
