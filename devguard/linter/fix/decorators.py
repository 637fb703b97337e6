"""Decides whether `@guarded` on a function would select the device of its launch."""

from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import Ambient, Of
from devguard.linter.fix.dependents import Dependents
from devguard.linter.fix.signs import may_be_missing
from devguard.linter.fix.tensors import Tensors
from devguard.linter.syntax.terms import Param


def takes_decorator(
    analysis: Analysis, launch: Launch, tensors: Tensors, dependents: Dependents
) -> bool:
    frame, scope = launch.frame, launch.frame.scope
    if scope.kind != "def" or scope.yields or scope.is_async:
        return False
    unmet = [need for need in analysis.needs(launch) if not analysis.is_met(need, frame)]
    if any(need.current != Ambient(frame.definition.id) for need in unmet):
        return False
    return _finds_device(analysis, launch, tensors) and not dependents.would_change(
        launch, scope.start, scope.end
    )


def _finds_device(analysis: Analysis, launch: Launch, tensors: Tensors) -> bool:
    """Whether some argument is a tensor beside the launch's, and none before it is elsewhere."""
    frame, owner = launch.frame, launch.frame.definition.id
    devices = {device for each in analysis.tensors(launch) for device in each}
    if not any(isinstance(each, Of) and each.owner == owner for each in devices):
        return False
    for param in frame.scope.params:
        if any(frozenset((Of(owner, param.name), d)) in analysis.apart(frame) for d in devices):
            return False
        if _is_on_the_gpu(param, launch, tensors):
            return True
    return False


def _is_on_the_gpu(param: Param, launch: Launch, tensors: Tensors) -> bool:
    scope = launch.frame.scope
    if evidence.is_number(param, scope) or may_be_missing(param, scope, launch.call.path):
        return False
    return tensors.comes_from(param)
