"""DG004: a tensor is made on "cuda" or "cuda:0", and launched beside the caller's."""

from collections.abc import Iterator

from devguard.linter.checks import unguarded_launch
from devguard.linter.checks.claims import Claim, finding
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import HOST, Ambient, Need, Of, is_given
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax.terms import Call

TRIGGERS = unguarded_launch.TRIGGERS


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for launch in analysis.launches(frame):
        arguments = analysis.arguments(launch)
        given = frozenset(
            frozenset(spot.device for spot in spots)
            for spots in arguments
            if spots and all(isinstance(spot.device, Of) for spot in spots)
        )
        spots = dict.fromkeys(spot for each in arguments for spot in each) if given else {}
        for device, made, *_ in spots:
            if not made or made.frame is not frame or is_given(device) or device == HOST:
                continue
            assert isinstance(made.term, Call)
            is_current, kernel = isinstance(device, Ambient), launch.launcher.kernel
            where = "the current device" if is_current else "a fixed device"
            message = f"a tensor is made on {where}, then launched beside the caller's tensors"
            found = finding("DG004", frame, made.term, message, _HELP, kernel)._replace(
                notes=(
                    f"`{kernel}` is given it at line {frame.definition.row(launch.call.start)}",
                ),
                needs_two_gpus=is_current,
            )
            yield Claim(found, (Need(given, device),), launch, made if is_current else None)


_HELP = "make it with `device=tensor.device`"
