"""DG007: something that lives on one device is cached under a key without the device."""

from collections.abc import Iterator
from itertools import islice

from devguard.linter.checks import kept
from devguard.linter.checks.claims import Claim, Trigger
from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.bound import TENSOR, bound_values, tells_devices_apart
from devguard.linter.devices.model import Ambient, Devices, Of, is_given
from devguard.linter.findings import Finding, Span
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.classes import class_of
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.stores import Put, is_same_holder, without_keys
from devguard.linter.semantic.trails import Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import Frame, Written, name_of, open_frame
from devguard.linter.syntax import search
from devguard.linter.syntax.outline import NO_CLASS, Unit
from devguard.linter.syntax.source import WORD
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Op,
    Param,
    Term,
    With,
    bare,
    last_name,
    spelling,
    walk,
)

_MODULE_STATE = ("_buffers", "_parameters", "_modules")  # nn.Module's, which `.to()` moves


def _may_cache(module: Module, frameworks: Frameworks, makers: list[int]) -> list[int]:
    """Of the units that may make such a value or call one that does, those that may keep it."""
    names = {name for unit in makers if (name := module.units[unit].name) and name[:2] != "__"}
    callers = {unit for name in names for unit in module.mentions(name)}
    words = frameworks.words("caches")
    caches = module.with_aliases(words)
    return [unit for unit in sorted({*makers, *callers}) if _may_keep(module, caches, unit)]


def _may_keep(module: Module, caches: set[str], index: int) -> bool:
    source, unit = module.source, module.units[index]
    if any(index in module.mentions(word) for word in ("global", "nonlocal")):
        return True
    decorators = source.masked[unit.start : unit.header if unit.name else unit.end]
    if "@" in decorators and not caches.isdisjoint(WORD.findall(decorators)):
        return True
    defaults = module.mentions("setdefault").get(index, ())
    stores = [(search.receiver(source, at), True) for at in defaults]
    for word, is_keyed in {*stores, *search.stored_into(source, unit.start, unit.end)}:
        where = source, word, unit.start, unit.end
        roots = search.origins(*where) if word.isidentifier() else {"__class__"}
        if any(each in (")", "type", "__class__") or module.candidates(each) for each in roots):
            return True
        is_table = is_keyed and unit.name != "__init__" and (defaults or search.is_probed(*where))
        if (is_table or "classmethod" in decorators) and _may_outlive(module, unit, roots):
            return True
    return False


def _may_outlive(module: Module, unit: Unit, roots: set[str]) -> bool:
    """A receiver does, and so do a default and the variables that an inner function has."""
    code = module.source.masked[unit.header : unit.end]
    header = code[: module.source.closing(unit.header + code.find("(")) - unit.header]
    first = WORD.findall(header.partition("(")[2])[: unit.owner != NO_CLASS]
    has_default = any(each in "".join(header.split()) for each in ("={", "=dict(", "=["))
    return has_default or WORD.findall(code).count("def") > 1 or not roots.isdisjoint(first)


TRIGGERS = (
    Trigger(
        ("loaders", "compiled-kernels", "device-queries"),
        ("run",),
        search.placements,
        pick=_may_cache,
    ),
)


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    if frame.scope.kind != "def":
        return
    for put in kept.caches(frame):
        on_instance = kept.is_on_instance(put, frame)
        # An object's own attribute is its state, unless it is a table.
        is_table = put.keys and last_name(put.holder) not in _MODULE_STATE
        if on_instance and (not is_table or frame.scope.name == "__init__"):
            continue
        if _is_emptied_first(put, frame) or _is_optimisers_state(analysis, put, frame):
            continue
        for what, devices in bound_values(analysis, put.value, frame):
            if on_instance and not _changes_between_calls(what, devices, frame):
                continue
            if not _is_covered(analysis, put, frame, devices) and not _is_per_process(
                analysis, frame
            ):
                yield _claim(frame, frame.definition.span(put.site), spelling(put.holder), what)
    if not frame.definition.owner or frame.definition.is_decorated("staticmethod", "classmethod"):
        yield from _memoised(analysis, frame)


def _is_emptied_first(put: Put, frame: Frame) -> bool:
    """Then no call sees what an earlier one stored."""
    return any(
        isinstance(call.func, Attr)
        and call.func.name == "clear"
        and is_same_holder(bare(call.func.base), put.holder)
        and call.start < put.site.start
        and not (call.path or call.is_nested)
        for call in frame.scope.calls
    )


def _is_optimisers_state(analysis: Analysis, put: Put, frame: Frame) -> bool:
    """`Optimizer.state` is keyed by the parameter."""
    of = class_of(frame.function.closure) if last_name(put.holder) == "state" else None
    return of is not None and analysis.evaluator.classes.inherits(of, "optimisers")


def _changes_between_calls(what: str, devices: Devices, frame: Frame) -> bool:
    """An object's tensors live on its own device, unless they follow an argument."""
    varying: set[object] = {Of(frame.definition.id, each.name) for each in frame.scope.params[1:]}
    return not devices.isdisjoint(
        varying | ({Ambient(frame.definition.id)} if what != TENSOR else set())
    )


def _memoised(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    span, scope = kept.cache_decorator(analysis, frame), frame.scope
    if not span or any(_is_device_key(analysis, each, frame) for each in scope.params):
        return
    for each in scope.returns:
        for what, devices in bound_values(analysis, each.value, frame):
            # A device that comes from the arguments is in the key.
            if not any(map(is_given, devices)) and not _is_per_process(analysis, frame):
                yield _claim(frame, span, scope.name, what)


def _is_device_key(analysis: Analysis, param: Param, frame: Frame) -> bool:
    """A parameter that is never read can only be there for the key."""
    is_read = next(evidence.direct_uses(param, frame.scope), None) or frame.scope.children
    is_own = frame.definition.owner and param is frame.scope.params[0]
    return not (is_read or is_own) or tells_devices_apart(analysis, param, frame, frozenset())


def _is_covered(analysis: Analysis, put: Put, frame: Frame, devices: Devices) -> bool:
    """The key holds the device, or the entry is checked against it, or moved when it is used."""
    if any(tells_devices_apart(analysis, key, frame, devices) for key in put.keys):
        return True
    if any(
        _is_object(key, frame) or _is_callers_key(analysis, key, put, frame) for key in put.keys
    ):
        return True
    for term in frame.scope.users:
        is_test = isinstance(term, Op) and term.name in ("Equal", "NotEqual")
        if is_test and all(tells_devices_apart(analysis, t, frame, devices) for t in term.parts()):
            return True
        if isinstance(term, Attr) and term.name == "to" and _is_entry(term.base, put):
            return True
    return False


def _is_object(key: Term, frame: Frame) -> bool:
    """A tensor or a stream is a key by its identity, and is on one device."""
    uses = [user for user, _ in evidence.direct_uses(bare(key), frame.scope)]
    attributes = {each.name for each in uses if isinstance(each, Attr)}
    is_entered = any(isinstance(each, With) for each in uses)
    return is_entered or not attributes.isdisjoint(("grad", "data", "shape", "device"))


def _is_entry(term: Term, put: Put) -> bool:
    return any(is_same_holder(without_keys(each)[0], put.holder) for each in walk(term))


def _is_callers_key(analysis: Analysis, key: Term, put: Put, frame: Frame) -> bool:
    """A key that is passed in whole, and says nothing of the value, is the callers' to build."""
    param = bare(key)
    if (
        not isinstance(param, Param)
        or param in walk(put.value)
        or evidence.is_number(param, frame.scope)
    ):
        return False
    uses = islice(Follower(analysis.evaluator).uses(frame), 8)
    calls = [(u.site, u.frame) for u in uses if isinstance(u, Use) and isinstance(u.site, Call)]
    given = [f.arguments.get(param) for each in calls for f in analysis.evaluator.frames(*each)]
    written = [each for each in given if isinstance(each, Written)]
    return not written or any(
        isinstance(bare(each.term), Param) or tells_devices_apart(analysis, *each, frozenset())
        for each in written
    )


def _is_per_process(analysis: Analysis, frame: Frame) -> bool:
    """Code for a process group has one GPU to a process."""
    module, unit = frame.definition.module, frame.definition.unit
    words, owner = analysis.frameworks.words("process-groups"), module.units[unit].owner
    if not any(map(module.mentions, ("distributed", *words))):
        return False
    for each in [n for n, u in enumerate(module.units) if n == unit or 0 <= owner == u.owner]:
        for inner in map(open_frame, module.definitions(each)):
            if any(isinstance(t, Attr) for word in words for t in inner.scope.named.get(word, ())):
                return True
            for call in inner.scope.calls:
                callees = analysis.nearby.evaluator.values(call.func, inner)
                if any(name_of(callee).startswith("torch.distributed.") for callee in callees):
                    return True
    return False


def _claim(frame: Frame, span: Span, name: str, what: str) -> Claim:
    message = f"`{name}` keeps {what} under no device, so another GPU is given the first one's"
    return Claim(
        Finding("DG007", frame.definition.id, span, message, "put the device in the key", name)
    )
