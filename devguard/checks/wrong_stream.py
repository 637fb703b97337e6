"""DG005: a launch goes to another device's stream, or to the default one and not the caller's."""

from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place
from devguard.analysis.launches import Launch
from devguard.analysis.module import Module
from devguard.analysis.resolver import is_none
from devguard.analysis.streams import stream_sources
from devguard.analysis.syntax.facts import Call, Const, Term, bare, last_name
from devguard.analysis.values import Definition, Plain, Result, Value
from devguard.findings import Finding

_ADVICE = "use the stream from `torch.cuda.current_stream(tensor.device)`"


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for launch in analysis.launches(module):
        frame = launch.function.frame
        for term in _streams(analysis, launch):
            sources = list(stream_sources(analysis.resolver, term, frame))
            is_default = launch.is_on_grid and all(map(is_none, sources))  # Triton's "current"
            if term is launch.stream and all(map(_is_null, sources)) and not is_default and sources:
                yield _finding(launch, launch.function, launch.call, "the null stream", False)
            for read in sources:
                if isinstance(read, Result) and (problem := _problem(analysis, launch, read, term)):
                    yield _finding(launch, read.frame.definition, read.call, *problem)


def _streams(analysis: Analysis, launch: Launch) -> list[Term]:
    """The stream that the launch names, or else the one that its function has entered."""
    if launch.stream:
        return [launch.stream]
    frame = launch.function.frame
    switches = [c for c in analysis.contexts.switches(launch.function) if c.at < launch.call.at]
    for context in reversed([*switches, *launch.call.where.contexts]):
        if isinstance(call := bare(context), Call) and "stream" in last_name(call).lower():
            roles = analysis.resolver.roles(call.func, frame)
            if roles & {"stream-guards", "set-stream"}:
                return list(call.arguments[:1])
            if "default-stream" in roles:
                return [call]
    # A launcher from the config, such as a ctypes function, takes its stream anywhere.
    is_listed = analysis.packs.configured and not launch.is_on_grid
    return [t for t in launch.call.arguments if "stream" in _words(t)] if is_listed else []


def _words(term: Term) -> str:
    return f"{last_name(term)} {last_name(bare(term))}".lower()


def _is_null(value: Value) -> bool:
    if isinstance(value, Plain):
        return isinstance(value.term, Const) and value.term.value in (0, None)
    return value.name.endswith(("CU_STREAM_LEGACY", "cudaStreamLegacy", "c_void_p", "CUstream"))


def _problem(
    analysis: Analysis, launch: Launch, read: Result, term: Term
) -> tuple[str, bool] | None:
    roles = analysis.packs.roles(read.name)
    if "default-stream" in roles:
        return None if _waits_for_caller(launch.function) else ("the default stream", False)
    if "current-stream" not in roles:
        return None
    # Follow a helper's read out to the call that the launching function makes.
    call, frame, guarded = read.call, read.frame, False
    while frame.site:
        guarded |= analysis.contexts.at(call.where, call.at, frame).decides
        call, frame = frame.site
    device = read.call.argument(0, "device", "device_index")
    places = analysis.devices.places(device, read.frame) if device else {Place.CURRENT}
    if frame.definition is not launch.function:
        return None  # read earlier and kept, which is DG006
    if places == {Place.FIXED} and _has_callers_tensors(analysis, launch):
        return "a fixed device's stream", False
    exposed = (
        places == {Place.CURRENT}
        and not guarded
        and not analysis.effect_at(call, launch.function).decides
    )
    if exposed and _has_callers_tensors(analysis, launch):
        return "the current device's stream, which may not be the tensors'", True
    return None


def _waits_for_caller(function: Definition) -> bool:
    return any(last_name(call) in ("wait_stream", "wait_event") for call in function.scope.calls)


def _has_callers_tensors(analysis: Analysis, launch: Launch) -> bool:
    origins = analysis.devices.launched(launch.call, launch.function.frame)
    return not origins or any(origin.place is Place.GIVEN for origin in origins)


def _finding(launch: Launch, function: Definition, call: Call, stream: str, two: bool) -> Finding:
    return Finding(
        "DG005",
        function.id,
        function.span(call),
        f"`{launch.kernel}` is launched on {stream}",
        _ADVICE,
        launch.kernel,
        needs_two_gpus=two,
        unless_guarded=launch.function.id if two else None,
    )
