"""Settles what the checks claim in one file, by the ways into its functions."""

from itertools import islice

from devguard.linter.checks.unguarded_launch import as_left
from devguard.linter.devices.model import Cause, Edge, Helper, Need, is_given
from devguard.linter.devices.ways import Way, Ways, is_backward
from devguard.linter.driver.records import Pending, Summary, Verdicts
from devguard.linter.findings import Listed, Step, WayIn
from devguard.linter.semantic.references import UNREADABLE

_STEPS_SHOWN = 5
_CALLERS_COUNTED = 32  # from this many on, a report does not say how many are guarded


def judge(path: str, summary: Summary, ways: Ways, is_strict: bool) -> Verdicts:
    errors = [(path, *summary.error)] if summary.error else []
    verdicts = Verdicts([], [], summary.comments, errors, [])
    for each in summary.pending:
        found = [way for need in each.needs or () if (way := ways.to(each.function, need))]
        way = min(found, key=lambda way: way.need.is_wrong_guard, default=None)
        if each.finding.code == "DG001":
            verdicts.launches.append(_launch(each, way, ways, is_strict, verdicts.helpers))
        elif each.needs is None or way or (is_strict and not _is_decorated(each, ways)):
            verdicts.findings.append(each.finding)
        while way and way.above:
            way = way.above
        if way and way.edge.entry == UNREADABLE:
            errors.append((way.edge.path, "invalid syntax, in a caller of a launch", way.edge.row))
    return verdicts


def _is_decorated(pending: Pending, ways: Ways) -> bool:
    """Whether the function's own decorators meet what its body does not."""
    return all(ways.is_decorated(pending.function, need) for need in pending.needs or ())


def _launch(
    pending: Pending, way: Way | None, ways: Ways, is_strict: bool, helpers: list[Helper]
) -> Listed:
    finding, function, needs = pending.finding, pending.function, pending.needs or ()
    row = Listed(finding.path, finding.span, function.name, finding.subject, "", "")
    causes = [need.cause for need in pending.met if need.cause]
    is_own = any(not need.cause for need in pending.met)
    if way:
        left = as_left(finding, way.need)._replace(way=_way_in(way, ways, needs))
        return row._replace(verdict=_VERDICTS[left.code], finding=left)
    edges = ways.last_edges(function, needs)
    last = [cause for edge in edges for cause in _causes(edge)]
    helpers += [each.helper for each in (*causes, *last) if each.helper]
    if not is_own and _is_decorated(pending, ways):
        by = f"by {(causes + last)[0].written}" if causes + last else "where no switch is needed"
        return row._replace(verdict="guarded", reason=by)
    if is_strict:
        left = as_left(finding, needs[0]) if needs else finding
        notes = ("`--strict` wants the guard in this function", *left.notes)
        return row._replace(verdict=_VERDICTS[left.code], finding=left._replace(notes=notes))
    if not needs:
        return row._replace(verdict="own-tensors", reason=_OWN)
    if all(map(is_backward, edges)):
        return row._replace(verdict="backward-only", reason=_BACKWARD)
    is_made = not last and not any(is_given(d) for e in edges for h in e.hops for d, _ in h.states)
    callers = tuple(_step(edge) for edge in ways.edges(function) if edge.caller)
    reason = "every way in " + (
        "makes its tensors on the current device" if is_made else "is guarded"
    )
    return row._replace(verdict="guarded-by-callers", reason=reason, guards=callers)


_VERDICTS = {"DG001": "unguarded", "DG002": "wrong-guard"}
_OWN = "all its tensors are made on the device that it runs on"
_BACKWARD = "only a `backward` reaches it, and autograd sets the device"


def _causes(edge: Edge) -> list[Cause]:
    return [cause for hop in edge.hops for _, cause in hop.states if cause]


def _step(edge: Edge) -> Step:
    return Step(edge.caller.name if edge.caller else "", edge.path, edge.row)


def _way_in(way: Way, ways: Ways, needs: tuple[Need, ...]) -> WayIn:
    calls, top = list[Step](), way
    while top.above:
        calls.append(_step(top.edge))
        top = top.above
    shown = calls if len(calls) <= _STEPS_SHOWN + 1 else [*calls[:_STEPS_SHOWN], calls[-1]]
    edge = top.edge
    where = edge.path if edge.row or edge.path != top.function.path else ""
    entry = Step(top.function.name, where, edge.row)
    omitted, files = len(calls) - len(shown), frozenset(each.path for each in calls)
    found = WayIn(edge.entry, entry, tuple(shown[::-1]), omitted, way.function.name, files)
    is_wanted = way.above and ways.may_be_mixed(way.function)
    edges = [*islice(ways.edges(way.function), _CALLERS_COUNTED)] if is_wanted else []
    direct = [each for each in edges if each.caller and len(edges) < _CALLERS_COUNTED]
    if not any(not each.apply(need) for each in direct for need in needs):
        return found
    unguarded = tuple(_step(e) for e in direct if any(ways.is_open(e, need) for need in needs))
    return found._replace(guarded=len(direct) - len(unguarded), unguarded=unguarded)
