"""Finds what a parsed unit does with a name: calls it, stores it, or lets it go elsewhere."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Def,
    Index,
    Items,
    Local,
    Op,
    Scope,
    Store,
    Term,
    alternatives,
    bare,
    children,
    last_name,
)


class Reference(NamedTuple):
    scope: int
    term: Term
    role: str  # "called", "passed", "stored" or "escapes"
    site: Call | Store | None
    is_result: bool  # the term comes from calling the name, as in `Name()` or `Name().method`


def inner_word(scope: int) -> str:
    """Stands for an inner function itself, which may have no name."""
    return f"<{scope}>"


def references(scopes: list[Scope], word: str, wrappers: frozenset[str]) -> list[Reference]:
    found = []
    # A decorator's first argument, as in `@wraps(f)` or `@register(f)`, only says which is meant.
    labels = {d for scope in scopes for d in scope.decorators if isinstance(d, Call)}
    for index, scope in enumerate(scopes):
        for term, role, site in _positions(scope, wrappers, labels):
            for leaf, contained in _leaves(term, wrappers):
                is_result = _starts_from(leaf, word)
                if is_result is not None:
                    actual = "escapes" if contained and role != "called" else role
                    found.append(Reference(index, leaf, actual, site, is_result))
    return found


def _positions(
    scope: Scope, wrappers: frozenset[str], labels: set[Call]
) -> Iterator[tuple[Term, str, Call | Store | None]]:
    for call in scope.calls:
        yield call.func, "called", call
        skipped = int(
            last_name(call) in wrappers
            or last_name(call) in ("isinstance", "wraps")
            or (call in labels and bool(call.args))
        )
        for argument in call.arguments[skipped:]:
            yield argument, "passed", call
    for store in scope.stores:
        yield store.value, "stored", store
    defaults = [param.default for param in scope.params if param.default]
    returned = [term for _, term in scope.returns] + [term for _, _, term in scope.yields]
    for term in defaults + returned:
        yield term, "escapes", None


def _leaves(term: Term, wrappers: frozenset[str]) -> Iterator[tuple[Term, bool]]:
    """What the term may be or hold, and whether it is inside a container."""
    seen, stack = set(), [(term, False)]
    while stack:
        term, contained = stack.pop()
        if term in seen:
            continue
        seen.add(term)
        if isinstance(term, Local) and not last_name(bare(term)):
            stack.append((term.value, contained))
        elif isinstance(term, Choice | Items) or (
            isinstance(term, Op) and term.name in ("Or", "each", "star")
        ):
            stack += [(child, contained or isinstance(term, Items)) for child in children(term)]
        elif isinstance(term, Index):
            stack.append((term.base, contained))
        elif isinstance(call := bare(term), Call) and call.args and last_name(call) in wrappers:
            stack.append((call.args[0], contained))
        else:
            yield term, contained


def _starts_from(term: Term, word: str) -> bool | None:
    """None if the word is not in the term's dotted name, else whether a call lies between."""
    stack, seen = [(term, False)], set()
    while stack:
        term, is_result = stack.pop()
        if term in seen:
            continue
        seen.add(term)
        if isinstance(term, Call):
            stack.append((term.func, True))
        elif (inner_word(term.scope) if isinstance(term, Def) else last_name(term)) == word:
            return is_result
        elif isinstance(term, Attr):
            stack.append((term.base, is_result))
        elif isinstance(term, Local):
            stack += [(each, is_result) for each in (term.value, *alternatives(term))]
    return None
