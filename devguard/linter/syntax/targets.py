"""What can be assigned to, and how a value is unpacked into it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import libcst as cst

from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Const,
    Index,
    Items,
    Op,
    Term,
    is_starred,
)


class Slot(NamedTuple):
    """An attribute or item that is assigned to. `key` is its name as a variable, if it has one."""

    term: Term
    key: str


Target = str | Slot | list[Any] | tuple[Any]  # a list unpacks, and a 1-tuple is starred


def names_in(node: Any) -> list[str]:
    if isinstance(node, cst.Tuple | cst.List):
        return [name for each in node.elements for name in names_in(each.value)]
    return [node.value] if isinstance(node, cst.Name) else []


def unpacked(target: Target, value: Term) -> Iterator[tuple[str | Slot, Term]]:
    if isinstance(target, str | Slot):
        yield target, value
    elif isinstance(target, list):
        is_exact = isinstance(value, Items) and len(value.items) == len(target)
        is_past_star = False
        for position, each in enumerate(target):
            if type(each) is tuple:
                is_past_star = True
                yield from unpacked(each[0], Items("list", [Op(terms.STAR, (value,))]))
            elif is_past_star:
                yield from unpacked(each, Index(value, Const(position - len(target))))
            elif is_exact and isinstance(value, Items) and not any(map(is_starred, value.items)):
                yield from unpacked(each, value.items[position])
            else:
                yield from unpacked(each, Index(value, Const(position)))
