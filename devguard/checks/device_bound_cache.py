"""DG007: something that lives on one device is cached under a key without the device."""

import re
from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place, device_argument
from devguard.analysis.module import Module
from devguard.analysis.syntax.facts import (
    ARITHMETIC,
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Items,
    Local,
    Op,
    Param,
    Term,
    bare,
    children,
    last_name,
    walk,
)
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition, Frame, Function, Result
from devguard.checks.kept import Kept, cache_decorator, kept_values
from devguard.findings import Finding

_DEVICE_WORD = re.compile(
    r"device|(?:^|_)(?:dev|gpu|rank|ordinal|ctx|context|stream)(?:$|_)|^id$|data_ptr", re.I
)


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for function in analysis.functions(module, "keepers"):
        if function.kind != "def":
            continue
        for kept in kept_values(function):
            if _is_a_cache(kept) and not _knows_the_device(analysis, kept):
                for what, sources in _bound(analysis, kept.value, function.frame):
                    if not _is_covered(kept, sources):
                        yield _finding(function, kept.span, kept.name, what)
        if span := cache_decorator(analysis, function):
            params = function.scope.params
            if any(_DEVICE_WORD.search(param.name) or param.name == "self" for param in params):
                continue
            for _, returned in function.scope.returns:
                for what, sources in _bound(analysis, returned, function.frame):
                    if not sources:  # a device that comes from the arguments is in the key
                        yield _finding(function, span, function.name, what)


def _is_a_cache(kept: Kept) -> bool:
    """It is filled only when found empty. Otherwise it is state, and is simply replaced."""
    if isinstance(kept.store, Call):
        return True
    name = last_name(kept.holder)
    asked = any(
        last_name(term) == name or (isinstance(term, Const) and term.value == name)
        for test in kept.store.where.path
        for term in walk(test.term)
    )
    in_handler = any(getattr(t.term, "name", "") == "except" for t in kept.store.where.path)
    return (asked or (in_handler and bool(kept.keys))) and (bool(kept.keys) or not kept.on_instance)


def _knows_the_device(analysis: Analysis, kept: Kept) -> bool:
    """The key holds the device, or the entry is checked against it or moved when it is used."""
    frame, name = kept.function.frame, last_name(kept.holder)
    if any(_names_a_device(analysis, key, frame) for key in kept.keys):
        return True
    for test in kept.store.where.path:
        for term in walk(test.term):
            if isinstance(term, Op) and term.name in ("Equal", "NotEqual"):
                if all(_names_a_device(analysis, side, frame) for side in term.operands):
                    return True
    return any(
        last_name(call) == "to"
        and call.at > kept.store.at
        and name in map(last_name, walk(call.func))
        for call in kept.function.scope.calls
    )


def _names_a_device(analysis: Analysis, term: Term, frame: Frame, depth: int = 2) -> bool:
    for each in _parts(term):
        if _DEVICE_WORD.search(last_name(each)) or last_name(each) in analysis.packs.words(
            "current-device"
        ):
            return True
        if isinstance(each, Call) and depth:  # a helper that builds the key
            for callee in analysis.resolver.values(each.func, frame):
                if isinstance(callee, Function):
                    inner = callee.definition
                    returned = (term for _, term in inner.scope.returns)
                    if any(_names_a_device(analysis, t, inner.frame, depth - 1) for t in returned):
                        return True
    return False


def _parts(term: Term) -> Iterator[Term]:
    """What the value is built from. A tensor's shape or dtype, or a device's type, ends a trail."""
    seen, stack = set(), [term]
    while stack:
        term = stack.pop()
        if term not in seen and not (isinstance(term, Attr) and term.name in _SAYS_NO_DEVICE):
            seen.add(term)
            yield term
            stack += children(term)


_SAYS_NO_DEVICE = frozenset(("type", "dtype", "shape", "size", "numel", "stride", "ndim", "dim"))


def _is_covered(kept: Kept, sources: list[Term]) -> bool:
    """The device comes from something in the key, or from the object that holds the cache."""
    in_key = {bare(part) for key in kept.keys for part in _parts(key)}
    params = [term for term in sources if isinstance(term, Param)]
    if kept.on_instance and all(param.position == 0 for param in params):
        return True
    return bool(params) and all(param in in_key for param in params)


def _bound(analysis: Analysis, value: Term, frame: Frame) -> Iterator[tuple[str, list[Term]]]:
    """What in the value is tied to a device, and the arguments that chose the device."""
    for term in walk(value, (Local, Choice, Items)):
        if isinstance(term, Local | Choice | Items | Const | Param):
            continue
        if what := _loaded(analysis, term, frame):
            yield what, []
            continue
        for place, made, made_in in (
            analysis.devices.origins(term, frame) if _keeps_tensor(term) else ()
        ):
            if isinstance(made, Call) and made_in is frame and place is not Place.HOST:
                device = device_argument(made)
                sources = [t for t in walk(device) if isinstance(t, Param)] if device else []
                if place is not Place.GIVEN or sources:
                    yield "a tensor", list(sources) if place is Place.GIVEN else []


def _keeps_tensor(term: Term) -> bool:
    """False for a test or a measurement, which makes a tensor and returns something else."""
    if isinstance(term, Op):
        return term.name in ARITHMETIC
    if isinstance(term, Call) and not isinstance(term.func, Attr):
        return device_argument(term) is not None
    return last_name(term) not in ("all", "any", "equal", "allclose")


def _loaded(analysis: Analysis, term: Term, frame: Frame) -> str:
    words = analysis.packs.words("loaders", "compiled-kernels")
    calls = [each for each in walk(term, (Local, Choice, Index, Attr)) if isinstance(each, Call)]
    for call in calls:
        # `check(cuModuleLoadData(...))` hands the module on.
        for each in (call, *(a for a in map(bare, call.args) if isinstance(a, Call))):
            if last_name(each) in analysis.packs.words("loaders"):
                return "a loaded module"
        is_candidate = last_name(call) in words or isinstance(bare(call.func), Index)
        if is_candidate and not isinstance(term, Attr):
            values = analysis.resolver.values(call, frame)
            if any(isinstance(v, Result) and analysis.finder.is_compiled(v) for v in values):
                return "a compiled kernel"
    return ""


def _finding(function: Definition, span: Span, name: str, what: str) -> Finding:
    return Finding(
        "DG007",
        function.id,
        span,
        f"`{name}` keeps {what} without its device, so a call for another GPU gets the first one's",
        "put the device in the key",
        name,
    )
