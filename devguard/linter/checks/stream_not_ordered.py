"""DG011: a wait or a `record_stream` names a stream that does not order the work."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.conditions import identity
from devguard.linter.devices.placement import Spot
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax.terms import Attr, Call, Term, bare, last_name, spelling

TRIGGERS = (
    Trigger(words=("wait_stream",), beside=("default_stream",)),
    Trigger(words=("record_stream",), pick=Trigger.also("with")),
)


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    waits, records = (_calls(frame, word) for word in ("wait_stream", "record_stream"))
    for side, call in waits:
        awaited = {_kinds(analysis, c, frame) for s, c in waits if _is_same(s, side, frame)}
        entered = {s.current.stream for s in analysis.flow.before(call, frame)}
        is_side = "current" not in {each.kind for each in analysis.flow.streams.of(side, frame)}
        is_default = _kinds(analysis, call, frame) == {"default"}
        contexts = (bare(each.context) for each in frame.scope.withs)
        chosen = (t for each in contexts if isinstance(each, Call) for t in each.arguments)
        is_default &= not any(_is_same(each, call.arguments[0], frame) for each in chosen)
        if is_default and is_side and frozenset(["current"]) not in awaited and entered == {None}:
            message = "waits for the default stream, but the caller's work is on the current one"
            yield _claim(frame, call, message, "wait for `torch.cuda.current_stream(device)`")
    for tensor, call in records:
        is_only = sum(_is_same(other, tensor, frame) for other, _ in records) == 1
        spots = analysis.nearby.tensor(tensor, frame) if is_only else ()
        if spots and all(_is_made_on(analysis, each, tensor, call, frame) for each in spots):
            message = "is given the stream that the tensor was made on, so it protects nothing"
            yield _claim(frame, call, message, "give it the stream that uses the tensor next")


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
