"""DG001 and DG002: on some way to a launch, the current device is not its tensors'."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import OVER_BUDGET, Fixed, Need
from devguard.linter.findings import Finding
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax import search


def _may_run(module: Module, _: Frameworks, units: list[int]) -> list[int]:
    runs, source = module.mentions("run"), module.source
    return [u for u in units if any(search.may_run_a_kernel(source, at) for at in runs.get(u, ()))]


TRIGGERS = (
    Trigger(shape=search.indexed_calls),
    Trigger(roles=("launchers",)),
    Trigger(words=("run",), beside=("grid", "packed_metadata", "triton"), pick=_may_run),
)


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    """A claim for every launch, since `devguard list` shows the clean ones too."""
    for launch in analysis.launches(frame):
        if not launch.launcher.is_forwarded:
            analysis.budget.renew()
            kernel = launch.launcher.kernel
            message = f"`{kernel}` is launched with no device guard"
            help = "launch it inside `with torch.cuda.device(tensor.device):`"
            found = finding("DG001", frame, launch.call, message, help, kernel)
            yield Claim(found, tuple(analysis.needs(launch)), launch)


def as_left(unguarded: Finding, need: Need) -> Finding:
    """The finding, given what is left of its need at the entry point."""
    cause = need.cause
    if any(OVER_BUDGET in each for each in (*need.tensors, {need.current})):
        note = f"where its tensors are is unknown: {OVER_BUDGET.reason}"
        unguarded = unguarded._replace(notes=(note, *unguarded.notes))
    if cause is None:
        return unguarded
    is_fixed = isinstance(need.current, Fixed)
    other = "selects a fixed device" if is_fixed else "does not select its tensors' device"
    if not need.is_wrong_guard:
        note = f"`{cause.written}` {cause.flaw or 'may switch nothing'}"
        return unguarded._replace(notes=(note, *unguarded.notes))
    message = f"`{unguarded.subject}` is launched under `{cause.written}`, which "
    wrong = unguarded._replace(code="DG002", message=message + (cause.flaw or other))
    if cause.is_wrong:
        return wrong
    obstacle = "the device that it selects may be meant"
    return wrong._replace(fix=None, obstacle=obstacle, needs_two_gpus=not is_fixed)
