"""DG010: a new thread starts on GPU 0, and does GPU work there although its owner has a device."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.contexts import subject
from devguard.linter.devices.model import CURRENT, Ambient, is_given
from devguard.linter.devices.placement import devices_of
from devguard.linter.findings import Finding, Span
from devguard.linter.semantic import classes
from devguard.linter.semantic.trails import CALL, Trail, Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import Frame, Written, open_frame
from devguard.linter.syntax.terms import NONE, Attr, Call, last_name, spelling

_STARTERS = ("thread-pools", "thread-starters")
TRIGGERS = (Trigger(roles=_STARTERS, beside=("device",), pick=Trigger.with_members("run")),)
_READS = ("current-stream", "new-stream", "device-waits")
_WORK = (*_READS, "context-users", "stream-guards", "graph-captures")
_ALLOCATORS = ("allocators", "like-allocators")
_DEPTH = 3


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for span, name, targets in _threads(analysis, frame):
        if _has_device(analysis, frame):
            uses = (use for run in targets for use in _work(analysis, run, _DEPTH))
            if use := next(uses, None):
                yield Claim(_finding(frame, span, name, use))


def _threads(analysis: Analysis, frame: Frame) -> Iterator[tuple[Span, str, Iterator[Frame]]]:
    """Where each thread starts, and the functions that it runs."""
    evaluator, definition = analysis.evaluator, frame.definition
    of = classes.class_of(frame.function.closure) if frame.scope.name == "run" else None
    if of and evaluator.classes.inherits(of, "thread-starters"):
        yield definition.header_span, of.definition.scope.name, iter([frame])
    for call in frame.scope.calls:
        for name in analysis.called(call, frame, *_STARTERS):
            position = analysis.frameworks.look_up("thread-target", name)
            if "thread-pools" in analysis.frameworks.roles(name):
                is_prepared = "initializer" in call.keywords or call.args[2:] or call.spread
                targets = [] if is_prepared else _submitted(analysis, call, frame)
            elif position is not None:
                given = [*call.args[position:], call.keywords.get("target", NONE)]
                targets = [Written(given[0], frame)]
            else:
                continue
            yield definition.span(call), spelling(call.func), _runs(analysis, targets)


def _submitted(analysis: Analysis, pool: Call, frame: Frame) -> list[Written]:
    follower = Follower(analysis.evaluator, frozenset([frame.definition.module.path]))
    trails = [Trail((method, CALL), is_hidden=True) for method in ("submit", "map")]
    uses = [use for each in trails for use in follower.follow(pool, frame, each)]
    calls = [(u.site, u.frame) for u in uses if isinstance(u, Use) and u.kind == "call"]
    return [Written(c.args[0], home) for c, home in calls if isinstance(c, Call) and c.args]


def _runs(analysis: Analysis, targets: list[Written]) -> Iterator[Frame]:
    for value in (each for target in targets for each in analysis.evaluator.values(*target)):
        yield from (open_frame(each.definition) for each in analysis.evaluator.as_functions(value))


def _has_device(analysis: Analysis, frame: Frame) -> bool:
    """Whether the function or its class selects a device, or is made with one."""
    while frame.closure and frame.closure.scope.kind == "def":
        frame = frame.closure
    of, words = classes.class_of(frame.function.closure), analysis.frameworks.words("set-device")
    owners = [frame, *classes.methods(classes.bodies(of, "__init__") if of else [])]
    params = [(p, f) for f in owners for p in f.scope.params[f.definition.owner is not None :]]
    if any(evidence.is_device(param, each.scope) for param, each in params):
        return True
    words |= frame.definition.module.with_aliases(words)
    bodies = [b for word in sorted(words) for b in (classes.bodies(of, word, False) if of else [])]
    return any(
        any(map(is_given, devices_of(analysis.nearby.device(subject(call), each))))
        for each in (frame, *classes.methods(bodies))
        for call in each.scope.calls
        if last_name(call.func) in words
    )


def _work(analysis: Analysis, frame: Frame, depth: int) -> Iterator[Written]:
    """The calls that use the device on which the thread started."""
    launches = {each.call for each in analysis.launches(frame)}
    for call in frame.scope.calls:
        if not all(isinstance(each, Ambient) for each in analysis.flow.current(call, frame)):
            continue
        if call in launches or _uses_current(analysis, call, frame):
            yield Written(call, frame)
        elif depth and _is_in_file(call, frame):
            for inner in analysis.evaluator.frames(call, frame):
                if inner.definition.module is frame.definition.module:
                    yield from _work(analysis, inner, depth - 1)


def _is_in_file(call: Call, frame: Frame) -> bool:
    return any(unit.name == last_name(call.func) for unit in frame.definition.module.units)


def _uses_current(analysis: Analysis, call: Call, frame: Frame) -> bool:
    word, frameworks = last_name(call.func), analysis.frameworks
    if analysis.called(call, frame, *_WORK):
        return not (call.arguments and analysis.called(call, frame, *_READS))
    is_move = isinstance(call.func, Attr) and word in ("to", *frameworks.backends)
    if not (is_move or word in (*evidence.NEW, *frameworks.words(*_ALLOCATORS))):
        return False
    given = call.keywords.get("device") or (is_move and next(iter(call.args), NONE))
    is_named = given and (given is not NONE or word in frameworks.backends)
    named = devices_of(analysis.nearby.device(given, frame)) if given and is_named else ()
    return bool(named) and all(each == CURRENT or isinstance(each, Ambient) for each in named)


def _finding(frame: Frame, span: Span, name: str, use: Written) -> Finding:
    assert isinstance(use.term, Call)
    where, row = use.frame.definition, use.frame.definition.row(use.term.start)
    message = f"`{name}` starts a thread on GPU 0, and never selects its owner's device there"
    help = (
        "call `torch.cuda.set_device(device)` first in the thread, or in the pool's `initializer`"
    )
    note = f"`{where.id.name}` calls `{spelling(use.term.func)}` at line {row}"
    return Finding("DG010", frame.definition.id, span, message, help, name, (note,), None, False)
