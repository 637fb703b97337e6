"""What DG006 and DG007 share: the values that a function keeps for later calls."""

from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.analysis import Analysis
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Free,
    Index,
    Param,
    Store,
    Term,
    bare,
    last_name,
    spelling,
)
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition


@dataclass
class Kept:
    function: Definition
    store: Store | Call
    holder: Term  # the global or attribute, without any keys
    keys: list[Term]
    value: Term
    on_instance: bool

    @property
    def name(self) -> str:
        return spelling(self.holder)

    @property
    def span(self) -> Span:
        return self.function.span(self.store)


def kept_values(function: Definition) -> Iterator[Kept]:
    scope = function.scope
    stores: list[tuple[Store | Call, Term, Term]] = [(s, s.target, s.value) for s in scope.stores]
    for call in scope.calls:
        if isinstance(call.func, Attr) and call.func.name == "setdefault" and len(call.args) == 2:
            stores.append((call, Index(call.func.base, call.args[0]), call.args[1]))
    for store, target, value in stores:
        holder, keys = _without_keys(target)
        root = holder
        while isinstance(root, Attr):
            root = bare(root.base)
        is_receiver = isinstance(root, Param) and root.position == 0 and function.owner is not None
        on_class = isinstance(root, Call) and last_name(root) == "type"
        if (
            isinstance(root, Free)
            or on_class
            or (is_receiver and last_name(root) in ("self", "cls"))
        ):
            yield Kept(function, store, holder, keys, value, last_name(root) == "self")


def _without_keys(target: Term) -> tuple[Term, list[Term]]:
    """`cache` and `[a, b]` for `cache[a][b]` or `cache.setdefault(a, {})[b]`."""
    keys = []
    while True:
        if isinstance(target, Index):
            keys.append(target.key)
            target = bare(target.base)
        elif isinstance(target, Call) and isinstance(target.func, Attr) and target.args:
            keys.append(target.args[0])
            target = bare(target.func.base)
        else:
            return target, keys


def cache_decorator(analysis: Analysis, function: Definition) -> Span | None:
    for head, _ in function.decorator_heads if function.kind == "def" else ():
        if "caches" in analysis.resolver.roles(head, function.outer_frame):
            source, name = function.module.source, last_name(head)
            word = source.masked.rfind(name, 0, source.masked.rfind("def ", 0, function.scope.at))
            return source.span(source.masked.rfind("@", 0, word), word + len(name))
    return None
