"""DG005: a kernel is launched on another device's stream, or on the default or null stream."""

from collections.abc import Iterator

from devguard.linter.checks import unguarded_launch
from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import Ambient, Need, is_given
from devguard.linter.devices.streams import Stream
from devguard.linter.findings import Finding
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax.terms import Call, last_name, walk

TRIGGERS = (*unguarded_launch.TRIGGERS, Trigger(roles=("current-stream", "default-stream")))
_DEPTH = 4


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for launch in _launches(analysis, frame, _DEPTH):
        streams = [each for each in analysis.streams(launch) if each.kind != "none"]
        for stream in streams:
            if stream.kind == "null" and len(streams) == 1:
                yield Claim(_finding(launch, Written(*launch[:2]), "the null stream"))
            # The default stream as one of several is the caller's own choice.
            elif stream.kind == "default" and len(streams) == 1 and stream.read:
                if not _is_ordered(frame) and not _is_ordered(stream.read.frame):
                    yield Claim(_finding(launch, stream.read, "the default stream"))
            # A stream that was read in some other call and kept is DG006's concern.
            elif stream.kind == "current" and stream.read and stream.read.frame.root is frame:
                yield from _of_another_device(analysis, launch, stream, stream.read)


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


def _is_ordered(frame: Frame) -> bool:
    return any(last_name(call.func) in ("wait_stream", "wait_event") for call in frame.scope.calls)


def _of_another_device(
    analysis: Analysis, launch: Launch, stream: Stream, read: Written
) -> Iterator[Claim]:
    tensors = frozenset(t for t in analysis.tensors(launch) if any(map(is_given, t)))
    for device in stream.devices if tensors else ():
        if isinstance(device, Ambient):
            text = "the current device's stream, which may not be the tensors'"
            found = _finding(launch, read, text)._replace(needs_two_gpus=True)
            yield Claim(found, (Need(tensors, device),))
        elif not is_given(device):
            yield Claim(_finding(launch, read, "a fixed device's stream"), (Need(tensors, device),))


def _finding(launch: Launch, where: Written, stream: str) -> Finding:
    assert isinstance(where.term, Call)
    kernel = launch.launcher.kernel
    help = "use the stream from `torch.cuda.current_stream(tensor.device)`"
    found = finding(
        "DG005", where.frame, where.term, f"`{kernel}` is launched on {stream}", help, kernel
    )
    return found._replace(needs_two_gpus=False)
