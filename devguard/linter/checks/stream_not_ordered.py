"""DG011: a wait or a `record_stream` names a stream that does not order the work."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.conditions import identity
from devguard.linter.devices.model import ON_DEFAULT_STREAM, Ambient, Need
from devguard.linter.devices.placement import Spot
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax.terms import Attr, Call, Term, bare, last_name, spelling

TRIGGERS = (
    Trigger(words=("wait_stream",), beside=("default_stream",)),
    Trigger(words=("record_stream",), pick=Trigger.also("with")),
)


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for side, call in _calls(frame, "wait_stream"):
        if _waits_only_for_default(analysis, side, call, frame) and not _blocks_on(side, frame):
            message = "waits for the default stream, but the caller's work is on the current one"
            claim = _claim(frame, call, message, "wait for `torch.cuda.current_stream(device)`")
            yield claim._replace(needs=(Need(ON_DEFAULT_STREAM, Ambient(frame.definition.id)),))
    records = _calls(frame, "record_stream")
    for tensor, call in records:
        is_only = sum(_is_same(other, tensor, frame) for other, _ in records) == 1
        spots = analysis.nearby.tensor(tensor, frame) if is_only else ()
        if spots and all(_is_made_on(analysis, each, tensor, call, frame) for each in spots):
            message = "is given the stream that the tensor was made on, so it protects nothing"
            yield _claim(frame, call, message, "give it the stream that uses the tensor next")


def _waits_only_for_default(analysis: Analysis, side: Term, call: Call, frame: Frame) -> bool:
    """And the function has entered no stream here, nor put work of its own on the default one."""
    waits = _calls(frame, "wait_stream")
    awaited = {_kinds(analysis, c, frame) for s, c in waits if _is_same(s, side, frame)}
    contexts = (bare(each.context) for each in frame.scope.withs)
    chosen = (t for each in contexts if isinstance(each, Call) for t in each.arguments)
    return (
        _kinds(analysis, call, frame) == {"default"}
        and _may_be_for_a_caller(analysis, call, frame)
        and frozenset(["current"]) not in awaited
        and "current" not in {each.kind for each in analysis.flow.streams.of(side, frame)}
        and {each.current.stream for each in analysis.flow.before(call, frame)} == {None}
        and not any(_is_same(each, call.arguments[0], frame) for each in chosen)
    )


def _may_be_for_a_caller(analysis: Analysis, call: Call, frame: Frame) -> bool:
    """An object that keeps the default stream orders its own work, unless it is given a tensor."""
    reads = (each.read for each in analysis.flow.streams.of(call.arguments[0], frame))
    return any(each and each.frame.root is frame for each in reads) or bool(analysis.given(frame))


def _blocks_on(side: Term, frame: Frame) -> bool:
    """Its work then overlaps none of this thread's. It runs beside, and waits for, another's."""
    methods = (each.func for each in frame.scope.calls if isinstance(each.func, Attr))
    return any(m.name == "synchronize" and _is_same(m.base, side, frame) for m in methods)


def _calls(frame: Frame, method: str) -> list[tuple[Term, Call]]:
    """Each with its receiver."""
    calls = (each for each in frame.scope.calls if each.arguments)
    return [(c.func.base, c) for c in calls if isinstance(c.func, Attr) and c.func.name == method]


def _is_same(left: Term, right: Term, frame: Frame) -> bool:
    return identity(left, frame) == identity(right, frame)


def _kinds(analysis: Analysis, call: Call, frame: Frame) -> frozenset[str]:
    return frozenset(each.kind for each in analysis.flow.streams.of(call.arguments[0], frame))


def _is_made_on(analysis: Analysis, spot: Spot, tensor: Term, record: Call, frame: Frame) -> bool:
    """Whether it is a new tensor, made in a block that has entered the very stream."""
    made = bare(tensor)
    if not spot.made or spot.made.term is not made or not isinstance(made, Call):
        return False
    if not analysis.evaluator.roles(made.func, frame) & {"allocators", "like-allocators"}:
        return False
    block = made.statement and made.statement.parent
    steps = [w for w in frame.scope.withs if block and block.start <= w.start < made.start]
    contexts = [c for c in (bare(w.context) for w in steps) if isinstance(c, Call) and c.arguments]
    streams = [each.arguments[0] for each in contexts if last_name(each.func) == "stream"]
    if not streams or not block or block.kind != "With":
        return False
    is_inside = block.start <= record.start < block.end
    given = bare(record.arguments[0])
    is_current = isinstance(given, Call) and made.start < given.start and is_inside
    is_current &= _kinds(analysis, record, frame) == {"current"}
    return is_current or _is_same(streams[-1], given, frame)


def _claim(frame: Frame, call: Call, message: str, help: str) -> Claim:
    name = spelling(call.func)
    found = finding("DG011", frame, call, f"`{name}` {message}", help, name)
    return Claim(found._replace(needs_two_gpus=False))
