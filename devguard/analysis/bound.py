"""Finds the parts of a value that live on one device: tensors, loaded modules, compiled kernels."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place, device_argument
from devguard.analysis.syntax.facts import (
    ARITHMETIC,
    Attr,
    Call,
    Choice,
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
from devguard.analysis.values import Frame, Function
from devguard.summary import Kind

_LEAVES_THE_DEVICE = frozenset(
    ("cpu", "item", "tolist", "numpy", "all", "any", "equal", "allclose")
)
_SIZES = frozenset(("size", "stride", "numel", "dim", "element_size", "data_ptr"))
_HELPER_DEPTH = 2


class Bound(NamedTuple):
    what: str
    chosen_by: list[Param]  # the arguments that its device comes from; none for the current one


def device_bound(analysis: Analysis, value: Term, frame: Frame) -> Iterator[Bound]:
    seen, stack = {value}, [value]
    while stack:
        term, inner = stack.pop(), tuple[Term, ...]()
        if isinstance(term, Local | Choice | Items) or (
            isinstance(term, Op) and term.name in ARITHMETIC
        ):
            inner = children(term)
        elif isinstance(term, Index) or (
            isinstance(term, Attr) and term.name in ("T", "data", "run")
        ):
            inner = (term.base,)
        elif isinstance(term, Call) and last_name(term) not in _LEAVES_THE_DEVICE | _SIZES:
            found = list(_made_by(analysis, term, frame))
            guards = [
                c
                for c in term.where.contexts
                if found and analysis.contexts.entering(c, frame).kind is Kind.GUARD
            ]
            selectors = [param for guard in guards for param in _params(guard)]
            yield from (Bound(what, chosen_by or selectors) for what, chosen_by in found)
            inner = () if found else _passed_through(analysis, term, frame)
        stack += [each for each in inner if each not in seen]
        seen.update(inner)


def _made_by(analysis: Analysis, call: Call, frame: Frame) -> Iterator[Bound]:
    name, words, resolver = last_name(call), analysis.packs.words, analysis.resolver
    if name in words("loaders"):
        yield Bound("a loaded module", [])
    elif name in words("compiled-kernels") or isinstance(bare(call.func), Index):
        if any(map(analysis.finder.is_compiled, resolver.values(call, frame))):
            yield Bound("a compiled kernel", [])
    elif name[:1].isupper():
        return  # a stream, an event or some other object
    elif isinstance(call.func, Attr) or name in words("allocators", "like-allocators"):
        yield from _tensor(analysis, call, frame)
    elif frame.depth < _HELPER_DEPTH:
        for callee in resolver.values(call.func, frame):
            if isinstance(callee, Function) and not callee.definition.module.is_kernel(
                callee.definition.unit
            ):
                yield from _returned(analysis, resolver.enter(callee, call, frame))


def _returned(analysis: Analysis, frame: Frame) -> Iterator[Bound]:
    for _, returned in frame.definition.scope.returns:
        for what, params in device_bound(analysis, returned, frame):
            given = [frame.arguments.get(param.name) for param in params]
            outer = [p for each in given if isinstance(each, tuple) for p in _params(each[0])]
            if outer or not params:
                yield Bound(what, outer)


def _tensor(analysis: Analysis, call: Call, frame: Frame) -> Iterator[Bound]:
    name, device = last_name(call), device_argument(call)
    places = analysis.devices.allocated_on(call, frame)
    is_like = name.endswith("_like") and analysis.resolver.roles(call.func, frame)  # not numpy's
    if not places and (is_like or name.startswith("new_")):
        device = children(call.func)[0] if name.startswith("new_") else call.argument(0, "input")
        places = analysis.devices.tensor_places(device, frame) if device else set()
    if Place.GIVEN not in places and places - {Place.HOST}:
        yield Bound("a tensor", [])
    elif Place.GIVEN in places and device and _params(device):
        yield Bound("a tensor", _params(device))


def _passed_through(analysis: Analysis, call: Call, frame: Frame) -> tuple[Term, ...]:
    """Whose device the result is on: a method's object, or what torch or a check is given."""
    if device_argument(call) and analysis.devices.allocated_on(call, frame):
        return ()
    if isinstance(call.func, Attr) and not analysis.devices.is_library(call.func, frame):
        return (call.func.base,)
    if any(value.name.startswith("torch.") for value in analysis.resolver.values(call.func, frame)):
        return call.args
    loads = analysis.packs.words("loaders")
    return tuple(arg for arg in call.args if isinstance(arg, Call) and last_name(arg) in loads)


def _params(term: Term) -> list[Param]:
    return [each for each in walk(term) if isinstance(each, Param)]
