"""DG001 and DG002: judges each launch by its own function and the ways into it, and says why."""

from typing import NamedTuple

from devguard.findings import Finding, FunctionId
from devguard.report.safe import shown_path
from devguard.summary import NO_EFFECT, Edge, Effect, Kind, LaunchSummary
from devguard.ways import Way, Ways

_CALLERS_SHOWN = 3
_STEPS_SHOWN = 5


class Verdict(NamedTuple):
    launch: LaunchSummary
    name: str  # "guarded", "guarded-by-callers", "own-tensors", "unguarded" or "wrong-guard"
    effect: Effect = NO_EFFECT
    way: Way | None = None

    @property
    def is_finding(self) -> bool:
        return self.name in ("unguarded", "wrong-guard")


def judge(launch: LaunchSummary, ways: Ways, strict: bool) -> Verdict:
    effect, way = launch.effect, None
    if effect.kind is Kind.GUARD:
        return Verdict(launch, "guarded", effect)
    if not effect.decides:
        way = ways.to(launch.function)
        if way is None and not strict:
            return Verdict(launch, "guarded-by-callers")
        effect = effect.inside(way.effect) if way else effect
    made_where_it_runs = ("current", "fixed") if effect.kind is Kind.WRONG else ("current",)
    if not strict and launch.own_tensors in made_where_it_runs:
        return Verdict(launch, "own-tensors")
    return Verdict(launch, "unguarded" if effect.kind is Kind.NONE else "wrong-guard", effect, way)


def finding(verdict: Verdict, ways: Ways) -> Finding:
    launch, effect = verdict.launch, verdict.effect
    code, message = "DG001", f"`{launch.kernel}` is launched with no device guard"
    if verdict.name == "wrong-guard":
        code = "DG002"
        message = f"`{launch.kernel}` is launched under `{effect.written}`, which {effect.why}"
    fix, obstacle = launch.fix, launch.obstacle
    tensor = fix.tensors[0] if fix else "tensor"
    if effect.kind is Kind.WRONG:
        fix, obstacle = None, "the fixed device may be meant"
    return Finding(
        code,
        launch.function,
        launch.span,
        message,
        f"launch it inside `with torch.cuda.device({tensor}.device):`",
        launch.kernel,
        (*_explanation(verdict, ways), *(() if fix else [f"not fixable: {obstacle}"])),
        fix,
        needs_two_gpus=effect.kind is not Kind.WRONG,
    )


def reason(verdict: Verdict, ways: Ways) -> tuple[str, str]:
    """The verdict and its reason, for `devguard list`."""
    function, effect = verdict.launch.function, verdict.effect
    if verdict.name == "guarded":
        return verdict.name, f"by {effect.written}"
    if verdict.name == "own-tensors":
        return verdict.name, "all its tensors are made on the device that it runs on"
    if verdict.is_finding:
        wrong = [f"`{effect.written}` {effect.why}"] if verdict.name == "wrong-guard" else []
        return verdict.name, "; ".join(wrong + _explanation(verdict, ways))
    if ways.only_in_backward(function):
        return "backward-only", "only a `backward` reaches it, and autograd sets the device"
    sites = _sites([edge for edge in ways.edges[function] if edge.caller])
    return verdict.name, "every way in is guarded" + (f": {sites}" if sites else "")


def _explanation(verdict: Verdict, ways: Ways) -> list[str]:
    effect, way = verdict.effect, verdict.way
    notes = [f"`{effect.written}` {effect.why}"] if effect.why and effect.kind is Kind.NONE else []
    if way is None:
        return notes if effect.decides else [*notes, "`--strict` wants the guard in this function"]
    notes.append(f"way in: {_route(way)}")
    calls = [edge for edge in ways.edges[way.function] if edge.caller]
    bare = [edge for edge in calls if ways.is_open(edge)]
    if 0 < len(bare) < len(calls) and all(e.caller in ways.nodes or e.effect.decides for e in bare):
        which = "this one is" if len(bare) == 1 else f"these {len(bare)} are"
        guarded = len(calls) - len(bare)
        notes.append(f"{guarded} of {len(calls)} callers are guarded; {which} not: {_sites(bare)}")
    return notes


def _route(way: Way) -> str:
    first, steps = way.start or way, list[str]()
    while way.before and len(steps) < _STEPS_SHOWN:
        steps.insert(0, _name(way.function))
        way = way.before
    if way is not first:
        steps.insert(0, f"({way.length - 1} more)")
    edge, head = first.edge, _name(first.function)
    if edge.caller:
        return " -> ".join([_sites([edge]), head, *steps])
    is_elsewhere = edge.row or edge.path != first.function.path
    where = f" in {_place(edge)}" if is_elsewhere else ""
    return " -> ".join([f"{head} ({edge.entry}{where})", *steps])


def _name(function: FunctionId) -> str:
    return f"`{function.name}`"


def _place(edge: Edge) -> str:
    return shown_path(edge.path) + (f":{edge.row}" if edge.row else "")


def _sites(edges: list[Edge]) -> str:
    shown = [f"{_name(e.caller)} at {_place(e)}" for e in edges[:_CALLERS_SHOWN] if e.caller]
    return ", ".join(shown + ["..."] * (len(edges) > _CALLERS_SHOWN))
