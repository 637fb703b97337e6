"""DG005: a kernel is launched on another device's stream, or on the default or null stream."""

from collections.abc import Iterator

from devguard.linter.checks import unguarded_launch
from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.checks.kept import root_of
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import (
    FIRST_CAPTURE,
    HOST,
    ON_DEFAULT_STREAM,
    Ambient,
    Need,
    Of,
    is_given,
    tensors_of,
)
from devguard.linter.devices.streams import Stream
from devguard.linter.findings import Finding
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax.terms import (
    NONE,
    Call,
    Param,
    Statement,
    Term,
    bare,
    last_name,
    spelling,
    walk,
)

TRIGGERS = (
    *unguarded_launch.TRIGGERS,
    Trigger(roles=("graph-captures",), pick=Trigger.also("with")),
    Trigger(roles=("current-stream", "default-stream")),
)
_DEPTH = 4
_HELP = "use the stream from `torch.cuda.current_stream(tensor.device)`"


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for launch in _launches(analysis, frame, _DEPTH):
        # In `kernel[grid, block, 0, shared]`, Numba's 0 only fills the place.
        absent = ("none", "null") if _has_own_streams(analysis, launch) else ("none",)
        streams = [each for each in analysis.streams(launch) if each.kind not in absent]
        if launch.frame is frame and _is_off_torchs_stream(analysis, launch, streams):
            text = "its own library's stream, but works on torch's memory"
            yield Claim(_finding(launch, Written(*launch[:2]), text))
            continue
        for stream in streams:
            if stream.kind == "null" and len(streams) == 1:
                found = _finding(launch, Written(*launch[:2]), "the null stream")
                yield Claim(found, _unless_on_default(analysis, launch, frame))
            # The default stream as one of several is the caller's own choice.
            elif stream.kind == "default" and len(streams) == 1 and stream.read:
                if not _is_ordered(frame) and not _is_ordered(stream.read.frame):
                    found = _finding(launch, stream.read, "the default stream")
                    yield Claim(found, _unless_on_default(analysis, launch, frame))
            # A stream that was read in some other call and kept is DG006's concern.
            elif stream.kind == "current" and stream.read and stream.read.frame.root is frame:
                yield from _of_another_device(analysis, launch, stream, stream.read)
    for step in frame.scope.withs if frame.scope.kind == "def" else ():
        if isinstance(call := bare(step.context), Call):
            yield from _of_block(analysis, call, frame)


def _unless_on_default(analysis: Analysis, launch: Launch, frame: Frame) -> tuple[Need] | None:
    """The default stream is right for a script or a thread that has entered no other."""
    is_entered = any(each.current.stream for each in analysis.state(launch))
    return None if is_entered else (Need(ON_DEFAULT_STREAM, Ambient(frame.definition.id)),)


def _of_block(analysis: Analysis, call: Call, frame: Frame) -> Iterator[Claim]:
    """These contexts put all that their block does on the wrong stream."""
    name = spelling(call.func)
    if call.arguments and analysis.called(call, frame, "stream-guards"):
        streams = [*analysis.flow.streams.of(call.arguments[0], frame)]
        if len(streams) == 1 and (first := streams[0]).kind == "default" and first.read:
            assert isinstance(first.read.term, Call)
            message = "this block runs on the default stream, not on the caller's"
            blamed = finding("DG005", first.read.frame, first.read.term, message, _HELP, name)
            yield from [Claim(blamed._replace(needs_two_gpus=False))] * (not _is_ordered(frame))
    elif (
        analysis.called(call, frame, "graph-captures") and call.keywords.get("stream", NONE) is NONE
    ):
        inner = [c for c in frame.scope.calls if call.statement in _enclosing(c) and c is not call]
        if call.args[2:] or call.spread or any(e.call in inner for e in analysis.launches(frame)):
            return  # a launch there is DG002
        parts = [(t, _is_given(t, c, frame)) for c in inner for t in (*c.arguments, c.func)]
        places = analysis.whole([Written(term, frame) for term, _ in parts])
        is_own = any(each and not any(map(is_given, each - {HOST})) for each in places)
        used = [each for each, (_, is_passed) in zip(places, parts, strict=True) if is_passed]
        tensors = tensors_of([*([] if is_own else used), analysis.given(frame)])
        message = f"`{name}` captures on one stream for the whole process, of the first GPU used"
        help = "pass `stream=torch.cuda.Stream(device)`"
        if any(isinstance(device, Of) for each in tensors for device in each):
            blamed = finding("DG005", frame, call, message, help, name)
            yield Claim(blamed, (Need(tensors, FIRST_CAPTURE),))


def _is_given(term: Term, call: Call, frame: Frame) -> bool:
    """A parameter that is passed as it is, or anything of the method's own object."""
    is_own = frame.definition.owner is not None and [root_of(term)] == frame.scope.params[:1]
    return is_own or (isinstance(bare(term), Param) and term is not call.func)


def _enclosing(call: Call) -> Iterator[Statement | None]:
    statement = call.statement
    while statement:
        yield statement
        statement = statement.parent


def _has_own_streams(analysis: Analysis, launch: Launch) -> bool:
    return launch.launcher.maker.partition(".")[0] in analysis.frameworks.words("array-packages")


def _is_off_torchs_stream(analysis: Analysis, launch: Launch, streams: list[Stream]) -> bool:
    """CuPy and Numba have a current stream of their own, until they are handed torch's."""
    (call, frame, _), words = launch, analysis.frameworks.words
    if not _has_own_streams(analysis, launch):
        return False
    bridges = (t for word in words("stream-bridges") for t in frame.scope.named.get(word, ()))
    is_named = streams and analysis.stream_argument(launch)
    if is_named or any(bridges) or _is_ordered(frame, "synchronize"):
        return False
    calls = [each for each in walk(*call.arguments) if isinstance(each, Call)]
    if streams and any(last_name(each.func) in words("pointers") for each in calls):
        return True
    views = [each for each in calls if last_name(each.func) in words("torch-views") and each.args]
    return any(
        "torch-views" in analysis.evaluator.roles(each.func, frame)
        and any(_is_torchs(analysis, part, frame) for part in walk(each.args[0]))
        for each in views
    )


def _is_torchs(analysis: Analysis, term: Term, frame: Frame) -> bool:
    if isinstance(term, Param):
        return evidence.is_tensor(term, frame.scope) and bool(
            frame.definition.module.mentions("torch")
        )
    return isinstance(term, Call) and "allocators" in analysis.evaluator.roles(term.func, frame)


def _launches(analysis: Analysis, frame: Frame, depth: int) -> Iterator[Launch]:
    """The function's own, and those of the calls to which it gives a stream."""
    yield from analysis.launches(frame)
    words = analysis.frameworks.words("current-stream", "default-stream")
    module = frame.definition.module
    may_enter = frame.scope.withs and any(
        map(module.mentions, analysis.frameworks.words("default-stream"))
    )
    if not depth or not (frame.call or may_enter or words & frame.scope.named.keys()):
        return
    for call in frame.scope.calls:
        entered = [each.current.stream for each in analysis.flow.before(call, frame)]
        if any(each and each.kind == "default" for each in entered) or _passes_one(
            analysis, call, frame
        ):
            for inner in analysis.evaluator.frames(call, frame):
                yield from _launches(analysis, inner, depth - 1)


def _passes_one(analysis: Analysis, call: Call, frame: Frame) -> bool:
    words = analysis.frameworks.words("current-stream", "default-stream")
    suspects = [
        t for t in call.arguments if frame.call or not words.isdisjoint(map(last_name, walk(t)))
    ]
    return any(stream.read for each in suspects for stream in analysis.flow.streams.of(each, frame))


def _is_ordered(frame: Frame, *more: str) -> bool:
    waits = ("wait_stream", "wait_event", *more)
    return any(last_name(call.func) in waits for call in frame.scope.calls)


def _of_another_device(
    analysis: Analysis, launch: Launch, stream: Stream, read: Written
) -> Iterator[Claim]:
    tensors = frozenset(t for t in analysis.tensors(launch) if any(map(is_given, t)))
    for device in stream.devices if tensors else ():
        if isinstance(device, Ambient):
            text = "the current device's stream, which may not be the tensors'"
            found = _finding(launch, read, text)._replace(needs_two_gpus=True)
            yield Claim(found, (Need(tensors, device),), launch, read)
        elif not is_given(device):
            yield Claim(_finding(launch, read, "a fixed device's stream"), (Need(tensors, device),))


def _finding(launch: Launch, where: Written, stream: str) -> Finding:
    assert isinstance(where.term, Call)
    kernel = launch.launcher.kernel
    found = finding(
        "DG005", where.frame, where.term, f"`{kernel}` is launched on {stream}", _HELP, kernel
    )
    return found._replace(needs_two_gpus=False)
