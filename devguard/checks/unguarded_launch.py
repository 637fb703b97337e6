"""DG001 and DG002: a launch can run while its tensors' device is not current."""

from devguard.analysis.callers import Edge
from devguard.analysis.contexts import Kind
from devguard.analysis.values import Definition
from devguard.analysis.verdicts import Analysis, Verdict
from devguard.analysis.ways import Way
from devguard.findings import Finding
from devguard.fix.tensors import plan_guard
from devguard.report.safe import shown_path

_CALLERS_SHOWN = 3
_STEPS_SHOWN = 5


def finding(analysis: Analysis, verdict: Verdict) -> Finding:
    launch, effect = verdict.launch, verdict.effect
    function, module = launch.function, launch.function.module
    if verdict.name == "unguarded":
        code, message = "DG001", f"`{launch.kernel}` is launched with no device guard"
    else:
        code = "DG002"
        message = f"`{launch.kernel}` is launched under `{effect.written}`, which {effect.why}"
    notes = describe(analysis, verdict)
    fix, obstacle = plan_guard(analysis, launch)
    tensor = fix.tensors[0] if fix else "tensor"
    advice = f"launch it inside `with torch.cuda.device({tensor}.device):`"
    if effect.kind is Kind.WRONG:
        fix, obstacle = None, "the fixed device may be meant"
    if not fix:
        notes.append(f"not fixable: {obstacle}")
    span = module.call_span(launch.call.at)
    return Finding(
        code, module.path, span, message, advice, function.qualified_name, launch.kernel,
        notes, fix, needs_two_gpus=effect.kind is not Kind.WRONG,
    )  # fmt: skip


def describe(analysis: Analysis, verdict: Verdict) -> list[str]:
    """Why the launch is unguarded."""
    effect, way = verdict.effect, verdict.way
    notes = [f"`{effect.written}` {effect.why}"] if effect.why and effect.kind is Kind.NONE else []
    if way is None:
        return notes or (["`--strict` wants a guard in the function itself"] * (not effect.decides))
    notes.append(f"way in: {_route(way)}")
    calls = [edge for edge in analysis.ways.edges[way.function] if edge.caller]
    bare = [edge for edge in calls if analysis.ways.is_open(edge)]
    if bare and len(bare) < len(calls):
        which = "this one is" if len(bare) == 1 else f"these {len(bare)} are"
        sites = ", ".join(map(_site, bare[:_CALLERS_SHOWN])) + ", ..." * (
            len(bare) > _CALLERS_SHOWN
        )
        guarded = len(calls) - len(bare)
        notes.append(f"{guarded} of {len(calls)} callers are guarded; {which} not: {sites}")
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
        return " -> ".join([_site(edge), head, *steps])
    elsewhere = edge.row or edge.module is not way.function.module or steps
    where = f" in {_place(edge)}" if elsewhere and "no caller" not in edge.entry else ""
    return " -> ".join([f"{head} ({edge.entry}{where})", *steps])


def _name(function: Definition) -> str:
    return f"`{function.qualified_name}`"


def _place(edge: Edge) -> str:
    return shown_path(edge.module.path) + (f":{edge.row}" if edge.row else "")


def _site(edge: Edge) -> str:
    return f"{_name(edge.caller)} at {_place(edge)}" if edge.caller else _place(edge)


def reason(analysis: Analysis, verdict: Verdict) -> tuple[str, str]:
    """The verdict and its reason, for `devguard list`."""
    function, effect = verdict.launch.function, verdict.effect
    if verdict.name == "guarded":
        return verdict.name, f"by {effect.written}"
    if verdict.name == "own-tensors":
        return verdict.name, "all its tensors are made on the device that it runs on"
    if verdict.is_finding:
        wrong = [f"`{effect.written}` {effect.why}"] * (verdict.name == "wrong-guard")
        return verdict.name, "; ".join(wrong + describe(analysis, verdict))
    if analysis.ways.only_in_backward(function):
        return "backward-only", "only a `backward` reaches it, and autograd sets the device"
    calls = [edge for edge in analysis.ways.edges[function] if edge.caller]
    sites = ", ".join(map(_site, calls[:_CALLERS_SHOWN])) + ", ..." * (len(calls) > _CALLERS_SHOWN)
    return verdict.name, "every way in is guarded" + (f": {sites}" if sites else "")
