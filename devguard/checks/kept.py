"""What DG006 and DG007 share: the values that a function keeps for later calls."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.analysis import Analysis
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Const,
    Free,
    Index,
    Items,
    Op,
    Param,
    Path,
    Store,
    Term,
    bare,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition


@dataclass
class Kept:
    store: Store | Call
    holder: Term  # the global or attribute, without any keys
    keys: list[Term]
    value: Term
    on_instance: bool

    @property
    def name(self) -> str:
        return spelling(self.holder)

    @property
    def conditions(self) -> list[Term]:
        """Every part of the conditions under which it is stored."""
        return [term for test in self.store.where.path for term in walk(test.term)]


def kept_values(function: Definition) -> list[Kept]:
    scope, found = function.scope, []
    stores: list[tuple[Store | Call, Term, Term]] = [(s, s.target, s.value) for s in scope.stores]
    for call in scope.calls:
        if isinstance(call.func, Attr) and call.func.name == "setdefault" and len(call.args) == 2:
            stores.append((call, Index(call.func.base, call.args[0]), call.args[1]))
    for store, target, value in stores:
        holder, keys = _without_keys(target)
        root = holder
        while isinstance(root, Attr):
            root = bare(root.base)
        is_own = isinstance(root, Param | Call) and last_name(root) in ("self", "cls", "type")
        is_default = isinstance(root, Param) and isinstance(root.default, Items)  # `cache={}`
        if is_own or is_default or (isinstance(root, Free) and not _is_closed_over(root, function)):
            found.append(Kept(store, holder, keys, value, last_name(root) == "self"))
    return found


def caches(function: Definition) -> Iterator[Kept]:
    """The stores that happen only when something is found empty. Other state is just replaced."""
    by_path: dict[Path, list[Kept]] = defaultdict(list)
    for kept in kept_values(function):
        by_path[kept.store.where.path].append(kept)
    for together in by_path.values():  # several buffers may be made under a test of one
        conditions = together[0].conditions
        is_cache = any(_is_missing(kept, conditions) for kept in together)
        yield from (kept for kept in together if is_cache or isinstance(kept.store, Call))


def _is_missing(kept: Kept, conditions: list[Term]) -> bool:
    name = last_name(kept.holder)
    if not kept.keys:
        return any(name in (last_name(t), isinstance(t, Const) and t.value) for t in conditions)
    for term in conditions:
        if isinstance(term, Op) and term.name == "except":
            return True
        is_test = isinstance(term, Op) and term.name in ("In", "NotIn")
        asked = term.operands[1] if isinstance(term, Op) and is_test else term
        holder, keys = _without_keys(bare(asked))
        if (is_test or keys) and last_name(holder) == name:
            return True
    return False


def _is_closed_over(name: Free, function: Definition) -> bool:
    """A local of an enclosing function lasts no longer than that call, unless it decorates."""
    outer = function.parent
    is_local = outer is not None and outer.kind == "def" and name.name in outer.scope.names
    return is_local and not any(last_name(head) == "wraps" for head, _ in function.decorator_heads)


def _without_keys(target: Term) -> tuple[Term, list[Term]]:
    """`cache` and `[a, b]` for `cache[a][b]` or `cache.setdefault(a, {})[b]`."""
    keys = []
    while True:
        if isinstance(target, Index):
            keys.append(target.key)
            target = bare(target.base)
        elif isinstance(target, Call) and isinstance(target.func, Attr) and _is_lookup(target):
            keys.append(target.args[0])
            target = bare(target.func.base)
        else:
            return target, keys


def _is_lookup(call: Call) -> bool:
    return bool(call.args) and last_name(call) in ("get", "setdefault", "pop")


def cache_decorator(analysis: Analysis, function: Definition) -> Span | None:
    for head, _ in function.decorator_heads:
        if "caches" in analysis.resolver.roles(head, function.outer_frame):
            source, name = function.module.source, last_name(head)
            word = source.masked.rfind(name, 0, source.masked.rfind("def ", 0, function.scope.at))
            return source.span(source.masked.rfind("@", 0, word), word + len(name))
    return None
