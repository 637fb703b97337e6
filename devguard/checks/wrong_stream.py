"""DG005: a launch goes to another device's stream, or to the default one and not the caller's."""

from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place
from devguard.analysis.launches import Launch
from devguard.analysis.module import Module
from devguard.analysis.resolver import is_none
from devguard.analysis.streams import stream_sources
from devguard.analysis.syntax.facts import Call, Const, Param, Term, bare, last_name, walk
from devguard.analysis.values import Definition, Frame, Function, Placed, Plain, Result, Value
from devguard.findings import Finding

_NULL_HANDLES = ("CU_STREAM_LEGACY", "cudaStreamLegacy", "c_void_p", "CUstream")


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for launch in analysis.launches(module):
        for term, frame in _streams(analysis, launch):
            sources = list(stream_sources(analysis.resolver, term, frame))
            # To a compiled Triton kernel, None means the current stream.
            is_current = launch.is_on_grid and all(map(is_none, sources))
            if term is launch.stream and sources and all(map(_is_null, sources)) and not is_current:
                yield _finding(launch, launch.function, launch.call, "the null stream")
            for source in sources:
                # The default stream as one of several is the caller's own choice.
                is_default = "default-stream" in analysis.packs.roles(source.name)
                if isinstance(source, Result) and not (is_default and len(sources) > 1):
                    yield from _judge_read(analysis, launch, source, _outermost(frame))


def _streams(analysis: Analysis, launch: Launch) -> list[Placed]:
    """The stream that the launch names, or else the one that its function has entered."""
    function, frame = launch.function, launch.function.frame
    if launch.stream:
        is_given = any(isinstance(term, Param) for term in walk(launch.stream))
        calls = analysis.finder.calls_of(function) if is_given else ()
        return [(launch.stream, each) for each in (frame, *calls)]
    switches = [call for call in analysis.contexts.switches(function) if call.at < launch.call.at]
    for context in reversed([*switches, *launch.call.where.contexts]):
        if entered := _entered(analysis, context, frame):
            return entered
    # A launcher from the config, such as a ctypes function, takes its stream anywhere.
    named = [
        t
        for t in launch.call.arguments
        if "stream" in f"{last_name(t)} {last_name(bare(t))}".lower()
    ]
    return [(term, frame) for term in named if not launch.is_on_grid]


def _entered(analysis: Analysis, context: Term, frame: Frame) -> list[Placed]:
    found: list[Placed] = []
    for value in analysis.resolver.values(context, frame):
        if not isinstance(value, Result):
            continue
        roles = analysis.packs.roles(value.name)
        if roles & {"stream-guards", "set-stream"}:
            found += [(stream, value.frame) for stream in value.call.arguments[:1]]
        elif "default-stream" in roles:
            found.append((value.call, value.frame))
        elif isinstance(value.callee, Function) and frame.depth < 3:  # a `contextmanager`
            inner = analysis.resolver.enter(value.callee, value.call, value.frame)
            contexts = [c for where, _, _ in inner.definition.scope.yields for c in where.contexts]
            found += [each for context in contexts for each in _entered(analysis, context, inner)]
    return found


def _is_null(value: Value) -> bool:
    if isinstance(value, Plain):
        return isinstance(value.term, Const) and value.term.value in (0, None)
    return value.name.endswith(_NULL_HANDLES)


def _outermost(frame: Frame) -> Definition:
    while frame.site:
        frame = frame.site[1]
    return frame.definition


def _judge_read(
    analysis: Analysis, launch: Launch, read: Result, user: Definition
) -> Iterator[Finding]:
    """`user` is the function whose call leads both to the read and to the launch."""
    roles, reader = analysis.packs.roles(read.name), read.frame.definition
    if "default-stream" in roles:
        calls = [*launch.function.scope.calls, *reader.scope.calls]
        if not any(last_name(call) in ("wait_stream", "wait_event") for call in calls):
            yield _finding(launch, reader, read.call, "the default stream")
    # A stream that was read in some other call and kept is DG006's concern.
    if "current-stream" not in roles or _outermost(read.frame) is not user:
        return
    origins = analysis.devices.launched(launch.call, launch.function.frame)
    if origins and not any(origin.place is Place.GIVEN for origin in origins):
        return
    places = analysis.devices.of_stream(read)
    if places == {Place.FIXED}:
        yield _finding(launch, reader, read.call, "a fixed device's stream")
    elif places == {Place.CURRENT} and not _is_guarded(analysis, read.call, read.frame):
        stream = "the current device's stream, which may not be the tensors'"
        finding = _finding(launch, reader, read.call, stream)
        yield finding._replace(needs_two_gpus=True, unless_guarded=user.id)


def _is_guarded(analysis: Analysis, call: Call, frame: Frame) -> bool:
    while frame.site:
        if analysis.contexts.at(call.where, call.at, frame).decides:
            return True
        call, frame = frame.site
    return analysis.effect_at(call, frame.definition).decides


def _finding(launch: Launch, function: Definition, call: Call, stream: str) -> Finding:
    return Finding(
        "DG005",
        function.id,
        function.span(call),
        f"`{launch.kernel}` is launched on {stream}",
        "use the stream from `torch.cuda.current_stream(tensor.device)`",
        launch.kernel,
        needs_two_gpus=False,
    )
