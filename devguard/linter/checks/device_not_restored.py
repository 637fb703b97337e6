"""DG003: a function sets the device or the stream, and does not put it back on every way out."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.contexts import subject
from devguard.linter.devices.flow import Run
from devguard.linter.devices.model import Of, is_given
from devguard.linter.devices.placement import devices_of
from devguard.linter.semantic import classes
from devguard.linter.semantic.trails import Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import Derived, Frame, Instance, Written, name_of
from devguard.linter.syntax.terms import Attr, Call, Param, Term, bare, last_name, spelling

TRIGGERS = (Trigger(roles=("set-device", "set-stream", "push-device")),)
_THREADS = frozenset(("thread-starters", "thread-pools", "pool-methods"))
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
            if all(_is_handed_back(analysis, first, each) for each in leaks):
                continue
        else:
            problem, blamed = "and leaves it changed", leaks
        for leak in blamed:
            culprit = _culprit(leak, frame)
            is_meant_to_end = is_context and culprit.frame is frame
            is_meant_to_end = is_meant_to_end or _saves(analysis, frame, what)
            if is_meant_to_end or _follows_a_tensor(analysis, frame, leak):
                yield _claim(culprit, what, problem)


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


def _is_handed_back(analysis: Analysis, first: Written, last: Written) -> bool:
    """Whether the last switch may be to an earlier value that other code has read."""
    placement = analysis.flow.placement
    went, back = (devices_of(placement.device(_argument(e), e.frame)) for e in (first, last))
    kinds = {each.kind for each in analysis.flow.streams.of(_argument(last), last.frame)}
    return went != back and all(map(is_given, back)) and kinds == {"given"}


def _argument(switch: Written) -> Term:
    assert isinstance(switch.term, Call)
    return subject(switch.term)


def _saves(analysis: Analysis, frame: Frame, what: str) -> bool:
    """Whether a later switch of the function takes an earlier reading back."""
    evaluator, roles = analysis.flow.evaluator, analysis.frameworks.roles
    first, *later = analysis.flow.trace(frame).switches
    given = [call.arguments[0] for call in later if call.arguments]
    return any(
        values and all(f"current-{what}" in roles(getattr(each, "name", "")) for each in values)
        for values in (evaluator.values(t, frame) for t in given if t not in first.arguments)
    )


def _follows_a_tensor(analysis: Analysis, frame: Frame, leak: Written) -> bool:
    """Start-up code is given a rank or a config. Code that is given a tensor runs many times."""
    values = analysis.flow.evaluator.values(_argument(leak), leak.frame)
    reads = [_read_from_a_tensor(each.term) for each in values if isinstance(each, Derived)]
    if len(reads) < len(values) or not all(reads) or _starts_a_thread(analysis, frame):
        return False
    devices = devices_of(analysis.flow.placement.device(_argument(leak), leak.frame))
    if any(devices & each for one in analysis.launches(frame) for each in analysis.tensors(one)):
        return True
    scope = frame.scope
    return any(
        (param.kind and leak.frame.depth <= 1)  # a wrapper's `*args`
        or "index" in reads
        or evidence.is_tensor(param, scope)
        or evidence.is_computed_on(param, scope)
        or _is_passed_on(param, frame)
        for param in scope.params[bool(frame.definition.owner) :]
        if Of(frame.definition.id, param.name) in devices
    )


def _read_from_a_tensor(term: Term) -> str:
    """`device` for `x.device`, and `index` for `x.device.index` or `x.get_device()`."""
    if isinstance(term, Call):
        return "index" * (last_name(term.func) == "get_device")
    if not isinstance(term, Attr):
        return ""
    is_index = term.name in ("index", "id") and last_name(term.base) == "device"
    return "index" if is_index else "device" * (term.name == "device")


def _is_passed_on(param: Param, frame: Frame) -> bool:
    """As a wrapper does: it selects an argument's device, and calls what it wraps with it."""
    wrapped = [each.name for each in frame.function.closure.scope.params]
    return any(last_name(c.func) in wrapped and param in c.args for c in frame.scope.calls)


def _starts_a_thread(analysis: Analysis, frame: Frame) -> bool:
    """A new thread's device is its own to choose."""
    uses = Follower(analysis.evaluator, frozenset([frame.definition.module.path])).uses(frame)
    return any(
        analysis.evaluator.roles(use.site.func, use.frame) & _THREADS
        for use in uses
        if isinstance(use, Use) and use.kind == "entry" and isinstance(use.site, Call)
    )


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
