"""DG007: something that lives on one device is cached under a key without the device."""

import re
from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.bound import device_bound
from devguard.analysis.module import Module
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Free,
    Op,
    Param,
    Term,
    bare,
    children,
    last_name,
    walk,
)
from devguard.analysis.syntax.hits import CACHE_NAME
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition, Frame, Function
from devguard.checks.kept import Kept, cache_decorator, caches
from devguard.findings import Finding

# A stream, a context, a pointer or an object's identity tells devices apart as well.
_DEVICE_WORD = re.compile(
    r"device|(?:^|_)(?:dev|gpu|rank|ordinal|ctx|context|stream)(?:$|_)|^id$|data_ptr", re.I
)
_DISTRIBUTED = ("symm_mem", " dist.", "world_size")
_KEEPS = frozenset(("str", "int", "repr", "hash", "tuple", "device", "format"))
_SAYS_NO_DEVICE = frozenset(("type", "dtype", "shape", "size", "numel", "stride", "ndim", "dim"))


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for function in analysis.functions(module, "keepers"):
        # Code for a process group has one GPU to a process.
        if function.kind != "def" or module.contains(
            (function.owner or function).unit, *_DISTRIBUTED
        ):
            continue
        for kept in caches(function):
            if _is_shared(kept, function) and not _knows_the_device(analysis, kept, function):
                for what, chosen_by in device_bound(analysis, kept.value, function.frame):
                    if not _is_covered(kept, chosen_by):
                        yield _finding(function, function.span(kept.store), kept.name, what)
        span = cache_decorator(analysis, function)
        names = [param.name for param in function.scope.params]
        if span and not any(_DEVICE_WORD.search(name) or name == "self" for name in names):
            for _, returned in function.scope.returns:
                for what, chosen_by in device_bound(analysis, returned, function.frame):
                    if not chosen_by:  # a device that comes from the arguments is in the key
                        yield _finding(function, span, function.name, what)


def _is_shared(kept: Kept, function: Definition) -> bool:
    """An object's attribute is its own state, unless it is called a cache and has keys."""
    holder = kept.holder
    if not isinstance(holder, Attr) or last_name(holder.base) in ("cls", "type", function.name):
        return True
    if kept.on_instance or (kept.keys and isinstance(holder.base, Free)):
        is_registry = holder.name in ("_buffers", "_modules")  # nn.Module's, which `.to()` moves
        return bool(kept.keys and CACHE_NAME.search(holder.name)) and not is_registry
    return True


def _knows_the_device(analysis: Analysis, kept: Kept, function: Definition) -> bool:
    """The key holds the device, or the entry is checked against it, or moved when it is used."""
    frame, name = function.frame, last_name(kept.holder)
    if any(_names_a_device(analysis, key, frame) for key in kept.keys):
        return True
    for key in kept.keys:  # built by the caller
        if isinstance(param := bare(key), Param):
            given = [call.arguments.get(param.name) for call in analysis.finder.calls_of(function)]
            if any(isinstance(each, tuple) and _names_a_device(analysis, *each) for each in given):
                return True
            if not given and "key" in param.name:
                return True
    moves = [c for c in function.scope.calls if last_name(c) == "to"]
    moves = [call for call in moves if name in map(last_name, walk(call.func))]
    tests = [term for call in moves for test in call.where.path for term in walk(test.term)]
    for term in (*kept.conditions, *tests):
        is_comparison = isinstance(term, Op) and term.name in ("Equal", "NotEqual")
        if is_comparison and all(_names_a_device(analysis, s, frame) for s in children(term)):
            return True
    return any(call.at > kept.store.at for call in moves)


def _names_a_device(analysis: Analysis, term: Term, frame: Frame, depth: int = 2) -> bool:
    for part in _parts(term):
        name = last_name(part)
        if name in analysis.packs.words("current-device"):
            return True
        if _DEVICE_WORD.search(name) and not _is_property(part):
            return True
        if isinstance(part, Call) and isinstance(part.func, Free) and depth:  # it builds the key
            for callee in analysis.resolver.values(part.func, frame):
                if isinstance(callee, Function):
                    inner, returned = callee.definition.frame, callee.definition.scope.returns
                    if any(_names_a_device(analysis, t, inner, depth - 1) for _, t in returned):
                        return True
    return False


def _is_property(term: Term) -> bool:
    """`get_device_capability()` is the same for two GPUs of one kind."""
    return last_name(term).endswith(("capability", "properties", "device_name", "device_type"))


def _parts(term: Term, into_calls: bool = True) -> Iterator[Term]:
    """What the value is built from. A tensor's shape or dtype, or a device's type, ends a trail."""
    seen, stack = set(), [term]
    while stack:
        term = stack.pop()
        if term not in seen and not (isinstance(term, Attr) and term.name in _SAYS_NO_DEVICE):
            seen.add(term)
            yield term
            is_opaque = isinstance(term, Call) and not into_calls and last_name(term) not in _KEEPS
            stack += () if is_opaque or _is_property(term) else children(term)


def _is_covered(kept: Kept, chosen_by: list[Param]) -> bool:
    """The device comes from something in the key, or from the object that holds the cache."""
    if kept.on_instance and any(param.position == 0 for param in chosen_by):
        return True
    in_key = {bare(part) for key in kept.keys for part in _parts(key, into_calls=False)}
    return bool(chosen_by) and in_key.issuperset(chosen_by)


def _finding(function: Definition, span: Span, name: str, what: str) -> Finding:
    message = f"`{name}` keeps {what} under no device, so another GPU is given the first one's"
    return Finding("DG007", function.id, span, message, "put the device in the key", name)
