"""Rewrites calls of Python's containers and helpers as the plain terms that they stand for."""

from devguard.linter.syntax.terms import (
    FOUND,
    ITEM,
    NONE,
    OPAQUE,
    STAR,
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Items,
    Op,
    Term,
    Test,
    bare,
)

NAMESPACE = "namespace"  # a kind of `Items`, whose keys are read as attributes


def _item(term: Term) -> Term:
    return Op(ITEM, (term,))


def _rows(*columns: Term) -> Term:
    return Items("list", [Op(STAR, (Items("list", [Items("tuple", list(columns))]),))])


def _or_default(term: Term, defaults: list[Term]) -> Term:
    """A search is expected to find something, as a loop with a `break` is."""
    missed = (Test(Op(FOUND, (Const(True),)), False),)
    return Choice([((), term), *((missed, each) for each in defaults[:1])])


def function(name: str, roles: frozenset[str], call: Call) -> Term | None:
    args, short = call.args, name.rpartition(".")[2]
    if "mappings" in roles:
        spread: list[Term] = [Op(STAR, (each,)) for each in (*args, *call.spread)]
        keys: list[Term] = [*map(Const, call.keywords), *[OPAQUE] * len(spread)]
        kind = "dict" if short != "SimpleNamespace" else NAMESPACE
        return Items(kind, [*call.keywords.values(), *spread], keys)
    if "collections" in roles:
        return Items("tuple" if short == "tuple" else "list", [Op(STAR, (a,)) for a in args])
    match name.removeprefix("builtins."), args:
        case "next", [source, *default]:
            return _or_default(_item(source), default)
        case "getattr", [base, key, *default] if isinstance(known := bare(key), Const):
            return _or_default(Attr(base, str(known.value)), default)
        case "getattr", [base, *_]:
            return Attr(base, "?")
        case "enumerate", [source, *_]:
            return _rows(Op("Add", (Const(0), Const(1))), _item(source))
        case "zip", _:
            return _rows(*map(_item, args))
        case "typing.cast", [_, value]:
            return value
    return None


def method(call: Call) -> Term | None:
    """For a receiver that is known to be a container."""
    assert isinstance(call.func, Attr)
    base = call.func.base
    match call.func.name, call.args:
        case "get" | "pop" | "setdefault", [key, *default]:
            missing = (Test(Op("In", (key, base)), False),) if call.func.name == "get" else ()
            return Choice([((), Index(base, key)), (missing, [*default, NONE][0])])
        case "pop" | "popleft", []:
            return _item(base)
        case "values" | "copy", []:
            return base
        case "items", []:
            return _rows(OPAQUE, _item(base))
    return None
