"""DG003: a function sets the device or the stream, and does not put it back on every way out."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.flow import Run
from devguard.linter.devices.model import Of
from devguard.linter.devices.placement import devices_of
from devguard.linter.semantic import classes
from devguard.linter.semantic.uses import Follower, Use
from devguard.linter.semantic.values import Derived, Frame, Instance, Written, name_of
from devguard.linter.syntax.terms import Attr, Call, Param, bare, last_name, spelling, walk

TRIGGERS = (Trigger(roles=("set-device", "set-stream", "push-device")),)
RUNS_ON_SETTERS = True  # also where one of the project's own setters is called


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    trace = analysis.flow.trace(frame)
    if frame.scope.kind != "def" or not trace.switches or frame.scope.name == "__exit__":
        return
    is_context = frame.scope.name == "__enter__" or frame.definition.is_decorated("contextmanager")
    run = _with_exit(analysis, frame, trace.run) if frame.scope.name == "__enter__" else trace.run
    for what in ("device", "stream"):
        returned, raised = (
            dict.fromkeys(getattr(each.current, f"{what}_set_by") for each in state)
            for state in run[:2]
        )
        leaks: list[Written] = [each for each in {**returned, **raised} if each]
        if not leaks or not all(_is_frameworks(analysis, each) for each in leaks):
            continue
        is_restored = not any(returned) and bool(returned)
        if is_restored:
            problem, blamed = "and an exception would leave it changed", leaks
        elif (first := _first(analysis, frame, what)) not in leaks and first:
            problem, blamed = "and does not put the earlier one back", [first]
        else:
            problem, blamed = "and leaves it changed", leaks
        for leak in blamed:
            is_meant_to_end = is_context or is_restored or _saves(analysis, frame, leak, what)
            if is_meant_to_end or _follows_a_tensor(analysis, frame, leak):
                yield _claim(_culprit(leak, frame), what, problem)


def _with_exit(analysis: Analysis, frame: Frame, run: Run) -> Run:
    """`__enter__`, then `__exit__`."""
    if of := classes.class_of(frame.function.closure):
        receiver = Instance(of, None, frame)
        for each in analysis.evaluator.classes.attribute(receiver, "__exit__"):
            for function in analysis.evaluator.as_functions(each):
                exits = function.closure.nested(function.definition, receiver)
                return Run(analysis.flow.run(exits, run.returned).returned, (), ())
    return run


def _is_frameworks(analysis: Analysis, switch: Written) -> bool:
    """A model may have a `set_device` of its own, which is about its weights."""
    assert isinstance(switch.term, Call)
    callees = analysis.flow.evaluator.values(switch.term.func, switch.frame)
    return any(name_of(each) and not name_of(each).startswith("?") for each in callees)


def _first(analysis: Analysis, frame: Frame, what: str) -> Written | None:
    """The function's first switch."""
    trace = analysis.flow.trace(frame)
    states = [*trace.before.values(), trace.run.returned]
    found = (getattr(each.current, f"{what}_set_by") for state in states for each in state)
    return next(filter(None, found), None)


def _saves(analysis: Analysis, frame: Frame, leak: Written, what: str) -> bool:
    """Whether the function also has a switch that takes an earlier reading back."""
    words = analysis.frameworks.words(f"current-{what}")
    others = [call for call in analysis.flow.trace(frame).switches if call is not leak.term]
    calls = (term for call in others for term in walk(*call.arguments) if isinstance(term, Call))
    return any(last_name(call.func) in words for call in calls)


def _follows_a_tensor(analysis: Analysis, frame: Frame, leak: Written) -> bool:
    """Start-up code is given a rank or a config. Code that is given a tensor runs again and again."""
    assert isinstance(leak.term, Call)
    argument = leak.term.arguments[0]
    devices = devices_of(analysis.flow.placement.device(argument, leak.frame))
    roots = {
        each.root for each in devices if isinstance(each, Of) and each.owner == frame.definition.id
    }
    values = analysis.flow.evaluator.values(argument, leak.frame)
    read = [
        t for v in values if isinstance(v, Derived) for t in walk(v.term) if isinstance(t, Attr)
    ]
    words = {each.name for each in read}
    if not words & {"device", "get_device"} or _starts_a_thread(analysis, frame):
        return False
    launched = {d for each in analysis.launches(frame) for t in analysis.tensors(each) for d in t}
    for param in frame.scope.params[bool(frame.definition.owner) :]:
        is_tensor = evidence.is_tensor(param, frame.scope) or evidence.is_computed_on(
            param, frame.scope
        )
        if param.name in roots and (
            is_tensor or "index" in words or launched & devices or param.kind
        ):
            return True
    return bool(launched & devices) or _is_passed_on(frame, roots, leak)


def _is_passed_on(frame: Frame, roots: set[str], leak: Written) -> bool:
    """As a wrapper does: it selects an argument's device, and calls what it wraps with it."""
    return not frame.definition.parent or any(
        isinstance(each, Param) and each.name in roots
        for call in frame.scope.calls
        if frame.closure and last_name(call.func) in (p.name for p in frame.closure.scope.params)
        for each in map(bare, call.args)
    )


def _starts_a_thread(analysis: Analysis, frame: Frame) -> bool:
    """A new thread's device is its own to choose."""
    for use in Follower(analysis.evaluator, frozenset([frame.definition.module.path])).uses(frame):
        if isinstance(use, Use) and use.kind == "entry" and isinstance(use.site, Call):
            if "threads" in analysis.evaluator.roles(use.site.func, use.frame):
                return True
    return False


def _culprit(leak: Written, root: Frame) -> Written:
    """A plain setter is not to blame for what it is told to set."""
    call, frame = leak
    while isinstance(call, Call) and frame.call and frame.caller and frame.root is root:
        if not call.arguments or not isinstance(bare(call.arguments[0]), Param):
            break
        call, frame = frame.call, frame.caller
    return Written(call, frame)


def _claim(switch: Written, what: str, problem: str) -> Claim:
    call, frame = switch
    assert isinstance(call, Call)
    name = spelling(call.func)
    message = f"`{name}` changes the current {what}, {problem}"
    help = f"use `with torch.cuda.{what}(...):`, or restore the {what} in `finally`"
    return Claim(
        finding("DG003", frame, call, message, help, name)._replace(needs_two_gpus=what == "device")
    )
