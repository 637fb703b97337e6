"""DG004: a tensor is made on "cuda" or "cuda:0", and launched beside the caller's."""

from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place, device_argument
from devguard.analysis.launches import Launch
from devguard.analysis.module import Module
from devguard.analysis.syntax.facts import Attr, Call, alternatives, last_name
from devguard.analysis.values import Frame
from devguard.findings import Finding
from devguard.fix.tensors import plan_move
from devguard.summary import Kind


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for launch in analysis.launches(module):
        frame = launch.function.frame
        if not analysis.devices.makes_its_own(frame):
            continue
        origins = analysis.devices.launched(launch.call, frame)
        if not any(origin.place is Place.GIVEN for origin in origins):
            continue
        for place, call, made_in in origins:
            if place not in (Place.CURRENT, Place.FIXED) or made_in is not frame:
                continue
            if not isinstance(call, Call) or not _always_misplaces(analysis, call, frame):
                continue
            if (
                place is Place.FIXED
                or analysis.effect_at(call, launch.function).kind is not Kind.GUARD
            ):
                yield _finding(analysis, launch, call, place)


def _finding(analysis: Analysis, launch: Launch, call: Call, place: Place) -> Finding:
    function, is_current = launch.function, place is Place.CURRENT
    fix = plan_move(analysis, launch, call) if is_current else None
    return Finding(
        "DG004",
        function.id,
        function.span(call),
        f"a tensor is made on {place.value}, then launched beside the caller's tensors",
        f"make it with `device={fix.tensors[0] if fix else 'tensor'}.device`",
        launch.kernel,
        (f"`{launch.kernel}` is given it at line {function.span(launch.call).row}",),
        fix,
        needs_two_gpus=is_current,
        unless_guarded=function.id if is_current else None,
    )


def _always_misplaces(analysis: Analysis, call: Call, frame: Frame) -> bool:
    """Not for a fallback, as in `device=device or "cuda"`, nor for a copy of a wrong device."""
    device = device_argument(call)
    copied = device and all(
        last_name(each) == "device" and isinstance(each, Attr) for each in alternatives(device)
    )
    return not copied and Place.GIVEN not in analysis.devices.allocated_on(call, frame)
