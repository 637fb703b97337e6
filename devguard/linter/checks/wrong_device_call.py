"""DG009: a query, wait, export or load acts on the current or a fixed GPU, not on the caller's."""

from collections.abc import Iterator

from devguard.linter.checks.claims import Claim, Trigger, finding
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import CURRENT, Ambient, Devices, Fixed, Need, Of
from devguard.linter.devices.placement import devices_of
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax.terms import (
    NONE,
    Attr,
    Call,
    Op,
    Param,
    Scope,
    Term,
    bare,
    holds,
    spelling,
)

_VERBS = {
    "device-queries": "describes",
    "device-waits": "waits for",
    "exporters": "needs its tensor on",
    "loaders": "loads onto",
}
_IS_NONE = {True: "Is", False: "IsNot"}
_GUARD_WORDS = ("with", "set_device")
TRIGGERS = (
    Trigger(roles=("device-queries",)),
    Trigger(roles=tuple(_VERBS)[1:], beside=_GUARD_WORDS, pick=Trigger.also("device", "device_of")),
)


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    for call in frame.scope.calls if frame.scope.kind == "def" else ():
        names = [n for n in analysis.called(call, frame, *_VERBS) if _is_known(analysis, n)]
        for role in _VERBS.keys() & frozenset().union(*map(analysis.frameworks.roles, names)):
            wanted = _wanted(analysis, frame, call, role)
            for device in _acted_on(analysis, frame, call, role) if wanted else ():
                if isinstance(device, Ambient) or (
                    isinstance(device, Fixed) and device.number >= 0
                ):
                    yield _claim(frame, call, role, Need(frozenset([wanted]), device))


def _is_known(analysis: Analysis, name: str) -> bool:
    """Another library's `get_device_capability` may choose its device in any way."""
    *owners, word = name.split(".")
    known = analysis.frameworks.packages | analysis.frameworks.backends
    return word.startswith("_") or not known.isdisjoint(owners)


def _wanted(analysis: Analysis, frame: Frame, call: Call, role: str) -> Devices:
    """The caller's device, for a query. For the rest, only that of a launch which is guarded.

    Without a guard, a wait or a load is on the device of the work round it, which is DG001's.
    """
    if role == "device-queries" and (given := analysis.given(frame)):
        return frozenset() if _is_fallback(call, frame.scope) else given
    states = [
        each.current for launch in analysis.launches(frame) for each in analysis.state(launch)
    ]
    found = [each.device for each in states if isinstance(each.device, Of) and not each.stream][:1]
    if role == "exporters" and found:
        exported = call.arguments[:1] or [call.func.base if isinstance(call.func, Attr) else NONE]
        return devices_of(analysis.nearby.tensor(exported[0], frame))
    return frozenset(found)


def _is_fallback(call: Call, scope: Scope) -> bool:
    """It is reached only where a parameter for a device was left out."""
    tests = (t for t, truth in holds(call.path) if type(t) is Op and t.name == _IS_NONE[truth])
    missing = (bare(each.operands[0]) for each in tests if each.operands[1] is NONE)
    return any(isinstance(each, Param) and evidence.is_device(each, scope) for each in missing)


def _acted_on(analysis: Analysis, frame: Frame, call: Call, role: str) -> Devices:
    named: Devices = frozenset([CURRENT])
    if role in ("device-queries", "device-waits") and call.arguments:
        named = devices_of(analysis.flow.placement.device(call.arguments[0], frame))
        if _is_worked_on(call.arguments[0], frame):
            return frozenset()
    if len(named) > 1:  # such as a fallback for when no device is given
        return frozenset()
    if named == {CURRENT}:
        return frozenset(each.current.device for each in analysis.flow.at(call, frame))
    return named


def _is_worked_on(device: Term, frame: Frame) -> bool:
    """The function makes its own tensors on that very device, or holds the caller's to it."""
    return isinstance(bare(device), Call) and any(
        (isinstance(user, Call) and user.keywords.get("device") is term)
        or (isinstance(user, Op) and user.name in ("Equal", "NotEqual"))
        for user, term in evidence.direct_uses(bare(device), frame.scope)
    )


def _claim(frame: Frame, call: Call, role: str, need: Need) -> Claim:
    name, is_current = spelling(call.func), isinstance(need.current, Ambient)
    where = "the current GPU" if is_current else "a fixed GPU"
    message = f"`{name}` {_VERBS[role]} {where}, in code that works on the caller's"
    takes_device = role in ("device-queries", "device-waits")
    help = "give it the tensors' device" if takes_device else "call it inside the guard"
    found = finding("DG009", frame, call, message, help, name)
    # Under a guard, a wait would no longer cover the work that it covers now.
    stray = Written(call, frame) if is_current and role != "device-waits" else None
    return Claim(found._replace(needs_two_gpus=is_current), (need,), made=stray)
