"""What the items of a container may stand for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from devguard.linter.semantic import names
from devguard.linter.semantic.stores import is_same_holder, puts, without_keys
from devguard.linter.semantic.values import (
    Class,
    Derived,
    External,
    Frame,
    Instance,
    Suspended,
    Value,
    Written,
    constant,
    open_frame,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Const,
    Index,
    Items,
    Name,
    Op,
    Param,
    Term,
    bare,
    is_starred,
    last_name,
)

if TYPE_CHECKING:
    from devguard.linter.semantic.evaluator import Evaluator


class Containers:
    def __init__(self, evaluator: Evaluator, reads_fields: bool) -> None:
        self._evaluator, self._values = evaluator, evaluator.values
        self._reads_fields = reads_fields

    def items(self, holder: Term, key: Term | None, term: Term, frame: Frame) -> Iterator[Value]:
        """With no key, any item."""
        is_open, is_empty = False, False
        for base in self._values(holder, frame):
            found: list[Value] = []
            if isinstance(base, Written) and isinstance(base.term, Items):
                if isinstance(key, Op) and key.name == terms.SLICE:
                    found = [Written(Items(base.term.kind, [Op("*", (holder,))]), frame)]
                else:
                    found = [*self.elements(base.term, base.frame, self._known(key, frame))]
                is_open, is_empty = True, is_empty or not found
                yield from found
                continue
            if isinstance(base, Suspended):
                found = [*self._evaluator.run(base)]
            elif isinstance(base, Class) or (isinstance(base, External) and _is_type(base.name)):
                found = [base]  # a generic
            elif isinstance(base, Instance) and key:
                call = Call(terms.OPAQUE, [key], {}, [], 0, 0, (), None)
                getters = self._evaluator.classes.attribute(base, "__getitem__")
                found = [
                    value for each in getters for value in self._evaluator.result(each, call, frame)
                ]
                is_open |= self._evaluator.classes.has(base, "__setitem__")
            elif constant(base):
                continue
            is_open |= not found and not self._evaluator.frameworks.roles(
                getattr(base, "name", "?")
            )
            yield from found or [Derived(getattr(base, "name", "?"), term, frame)]
        stored = (
            [v for each in self._stored(holder, frame) for v in self._values(*each)]
            if is_open
            else []
        )
        yield from stored or [Derived("?", term, frame)] * is_empty

    def _known(self, key: Term | None, frame: Frame) -> Const | None:
        is_simple = key is not None and isinstance(bare(key), Const | Param)
        found = self._values(key, frame) if key and is_simple else ()
        return constant(found[0]) if len(found) == 1 else None

    def elements(self, items: Items, frame: Frame, key: Const | None) -> Iterator[Value]:
        chosen = items.items
        if key and items.keys:
            pairs = zip(map(bare, items.keys), chosen, strict=True)
            chosen = [v for k, v in pairs if not isinstance(k, Const) or k.value == key.value]
        elif key and isinstance(key.value, int) and not any(map(is_starred, chosen)):
            chosen = chosen[key.value :][:1]
        for each in chosen:
            if isinstance(each, Op) and is_starred(each):
                inner = self._values(each.operands[0], frame)
                if key and items.keys and all(is_items(value) for value in inner):
                    yield from self._values(Index(each.operands[0], key), frame)
                else:
                    yield from self._values(_any_item(each), frame)
            else:
                yield from self._values(each, frame)

    def _stored(self, term: Term, frame: Frame) -> Iterator[Written]:
        """What is put into the container: here, or where it is a global or an attribute."""
        holder, keys = without_keys(term)
        frames, word = [frame], last_name(holder)
        if isinstance(holder, Name | Attr) and self._reads_fields:
            homes = [v.frame for v in self._values(holder, frame) if isinstance(v, Written)]
            for module in dict.fromkeys(each.definition.module for each in (frame, *homes)):
                others = [d for u in names.may_assign(module, word) for d in module.definitions(u)]
                frames += [open_frame(each) for each in others if each is not frame.definition]
        for each in frames:
            for put in puts(each.scope):
                if len(put.keys) == len(keys) + 1 and is_same_holder(put.holder, holder):
                    yield Written(put.value, each)


_ANY_ITEM: dict[Term, Term] = {}


def _any_item(starred: Op) -> Term:
    return _ANY_ITEM.setdefault(starred, Op(terms.ITEM, starred.operands))


def is_items(value: Value) -> bool:
    return isinstance(value, Written) and isinstance(value.term, Items)


def _is_type(name: str) -> bool:
    return name.partition(".")[0] in ("builtins", "typing", "collections", "queue", "asyncio")
