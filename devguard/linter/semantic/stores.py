"""What a scope puts into containers, attributes and globals."""

from functools import cache
from typing import NamedTuple

from devguard.linter.semantic.names import ADDERS
from devguard.linter.syntax.terms import (
    ITEM,
    OPAQUE,
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Local,
    Name,
    Op,
    Scope,
    Store,
    Term,
    bare,
    spelling,
)

LOOKUPS = ("get", "setdefault", "pop")


class Put(NamedTuple):
    """`holder[a][b] = value`, with any number of keys."""

    site: Store | Call
    holder: Term
    keys: tuple[Term, ...]
    value: Term


def without_keys(term: Term) -> tuple[Term, tuple[Term, ...]]:
    """`table` and `(a, b)` for `table[a][b]` or `table.setdefault(a, {})[b]`."""
    keys: tuple[Term, ...] = ()
    while len(keys) < 8:
        if isinstance(term, Local):
            if term.target:
                return term.target, keys
            term = term.value
        elif isinstance(term, Choice) and (len(term.arms) == 1 or _lookup_among(term)):
            term = _lookup_among(term) or term.arms[0][1]
        elif isinstance(term, Index):
            keys, term = (term.key, *keys), term.base
        elif isinstance(term, Call) and isinstance(term.func, Attr) and _is_lookup(term):
            keys, term = (term.args[0], *keys), term.func.base
        else:
            break
    return term, keys


def _is_lookup(term: Term) -> bool:
    is_method = isinstance(term, Call) and isinstance(term.func, Attr) and term.func.name in LOOKUPS
    return is_method and isinstance(term, Call) and bool(term.args)


def _lookup_among(choice: Choice) -> Term | None:
    """As in `inner = table.get(a)`, which is made and stored if it is missing."""
    return next(filter(_is_lookup, (bare(term) for _, term in choice.arms)), None)


def is_same_holder(left: Term, right: Term) -> bool:
    is_named = isinstance(left, Name | Attr) and isinstance(right, Name | Attr)
    return left is right or (is_named and spelling(left) == spelling(right))


@cache
def puts(scope: Scope) -> list[Put]:
    found = [Put(each, *without_keys(each.target), each.value) for each in scope.stores]
    for call in scope.calls:
        if isinstance(call.func, Attr) and call.func.name in ADDERS and call.args:
            holder, keys = without_keys(call.func.base)
            key = call.args[0] if call.func.name == "setdefault" else OPAQUE
            value = call.args[-1]
            value = Op(ITEM, (value,)) if call.func.name in ("extend", "update") else value
            found.append(Put(call, holder, (*keys, key), value))
        elif isinstance(call.func, Attr) and call.func.name == "update":
            holder, keys = without_keys(call.func.base)
            found += [Put(call, holder, (*keys, Const(k)), v) for k, v in call.keywords.items()]
    return found


def added_to(container: Term, scope: Scope) -> list[Term]:
    """What its own scope puts into it after it is written out."""
    return [put.value for put in puts(scope) if put.holder is container]
