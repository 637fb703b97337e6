"""DG004: a tensor is made on "cuda" or "cuda:0", and launched beside the caller's."""

from collections.abc import Iterator

from devguard.analysis.devices import Place, device_argument
from devguard.analysis.syntax.facts import Attr, Call, alternatives, last_name, spelling
from devguard.analysis.values import Frame
from devguard.analysis.verdicts import Analysis
from devguard.findings import Finding
from devguard.fix.tensors import plan_move


def check(analysis: Analysis) -> Iterator[Finding]:
    for launch in analysis.launches:
        function, frame = launch.function, launch.function.frame
        if not analysis.devices.makes_its_own(frame):
            continue
        origins = analysis.devices.launched(launch.call, frame)
        if not any(origin.place is Place.GIVEN for origin in origins):
            continue
        for place, call, made_in in origins:
            if (
                not isinstance(call, Call)
                or made_in is not frame
                or not _always_misplaces(analysis, call, frame)
            ):
                continue
            if place is Place.FIXED or (
                place is Place.CURRENT and analysis.is_exposed(call, function)
            ):
                fix = plan_move(analysis, launch, call) if place is Place.CURRENT else None
                yield Finding(
                    "DG004",
                    function.module.path,
                    function.module.call_span(call.at),
                    f"a tensor is made on {place.value}, then launched beside the caller's tensors",
                    f"make it with `device={fix.tensors[0] if fix else 'tensor'}.device`",
                    function.qualified_name,
                    launch.kernel,
                    [f"`{spelling(call.func)}` makes it, and `{launch.kernel}` is given it"],
                    fix,
                    needs_two_gpus=place is Place.CURRENT,
                )


def _always_misplaces(analysis: Analysis, call: Call, frame: Frame) -> bool:
    """Not for a mere fallback, as in `device=device or "cuda"`, nor a copy of a misplaced device."""
    device = device_argument(call)
    copied = device and all(
        last_name(each) == "device" and isinstance(each, Attr) for each in alternatives(device)
    )
    return not copied and Place.GIVEN not in analysis.devices.allocated_on(call, frame)
