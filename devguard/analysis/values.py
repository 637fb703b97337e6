"""What a term can stand for once names, imports and calls are followed across the package."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from devguard.analysis.module import Module, remembered
from devguard.analysis.parsing import scopes_of
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Free,
    Imported,
    Param,
    Scope,
    Store,
    Term,
    Test,
)
from devguard.analysis.syntax.outline import NO_CLASS, Unit
from devguard.analysis.syntax.sketch import Chain
from devguard.analysis.syntax.source import Span
from devguard.findings import FunctionId


class Definition:
    """A function, a class or a top-level statement. Nothing is parsed until `scope` is asked for.

    There is one object for each, so get it from `Definition.of`.
    """

    def __init__(self, module: Module, unit: int, index: int) -> None:
        self.module = module
        self.unit = unit
        self.index = index
        self.outlined: Unit = module.outline.units[unit]
        # The function or class that its unit is named after, rather than something inside it.
        self.is_outlined = index == 1 and self.outlined.kind in ("def", "class")

    @staticmethod
    def of(module: Module, unit: int, index: int) -> Definition:
        return _definition(module, unit, index)

    @staticmethod
    def all_in(module: Module, unit: int) -> list[Definition]:
        return [Definition.of(module, unit, index) for index in range(len(scopes_of(module, unit)))]

    def sibling(self, index: int) -> Definition:
        return Definition.of(self.module, self.unit, index)

    @cached_property
    def scope(self) -> Scope:
        return scopes_of(self.module, self.unit)[self.index]

    @cached_property
    def call_order(self) -> dict[Call, int]:
        return {call: number for number, call in enumerate(self.scope.calls)}

    @cached_property
    def kind(self) -> str:
        if self.is_outlined:
            return self.outlined.kind
        return self.scope.kind if self.index else "top"

    @cached_property
    def name(self) -> str:
        if self.is_outlined:
            return self.outlined.name
        return self.scope.name if self.index else "<module>"

    @cached_property
    def parent(self) -> Definition | None:
        """The enclosing function or class."""
        if self.index and not self.is_outlined and self.scope.parent:
            return self.sibling(self.scope.parent)
        owner = self.outlined.owner
        return None if owner == NO_CLASS else Definition.of(self.module, owner, 1)

    @cached_property
    def owner(self) -> Definition | None:
        """The class that this is a method of."""
        return self.parent if self.parent and self.parent.kind == "class" else None

    @cached_property
    def qualified_name(self) -> str:
        return f"{self.parent.qualified_name}.{self.name}" if self.parent else self.name

    @cached_property
    def id(self) -> FunctionId:
        return FunctionId(self.module.path, self.unit, self.index, self.qualified_name)

    def span(self, site: Call | Store) -> Span:
        source = self.module.source
        if isinstance(site, Call):
            return source.span(source.call_start(site.at), source.closing(site.at))
        return source.span(source.statement_start(site.at), site.at + 1)

    @cached_property
    def frame(self) -> Frame:
        """A call about whose arguments nothing is known."""
        return Frame(self)

    @cached_property
    def outer_frame(self) -> Frame:
        """Where its decorators, defaults and bases are evaluated."""
        return self.sibling(0 if self.is_outlined else self.scope.parent).frame

    @cached_property
    def decorator_heads(self) -> list[tuple[Term, bool]]:
        """`a.b` for `@a.b` and `@a.b(...)`, and which of the two it is."""
        if self.is_outlined:
            chains = self.module.decorators(self.unit)
            return [(self.term_for(chain), chain.called) for chain in chains]
        found = self.scope.decorators if self.index else []
        return [(d.func, True) if isinstance(d, Call) else (d, False) for d in found]

    @cached_property
    def bases(self) -> list[Term]:
        if self.is_outlined:
            return [self.term_for(chain) for chain in self.module.sketch(self.unit).bases]
        return self.scope.bases

    def term_for(self, chain: Chain) -> Term:
        """The term for a dotted name in this unit, without parsing it."""
        root, outline = chain.parts[0], self.module.outline
        local = [each for each in outline.imports.get(root, ()) if each.unit == self.unit]
        term: Term = Free(root)
        if local:
            term = Imported(local[-1].module, local[-1].name)
        elif self.owner and root == self.module.sketch(self.unit).receiver:
            term = Param(root, 1, 0)
        for name in chain.parts[1:]:
            term = Attr(term, name)
        return term


@remembered
def _definition(module: Module, unit: int, index: int) -> Definition:
    return Definition(module, unit, index)


@dataclass(eq=False, repr=False)
class Frame:
    """One call of a function: the setting in which its terms are resolved."""

    definition: Definition
    arguments: dict[str, Placed | Value] = field(default_factory=dict)
    receiver: Value | None = None
    closure: Frame | None = None
    site: tuple[Call, Frame] | None = None
    depth: int = 0
    callees: dict[tuple[Term, Definition], Frame] = field(default_factory=dict)


class Value:
    """The base of all values. `name` is the dotted name that the packs would know it by."""

    name = "?"


Placed = tuple[Term, Frame]
Tests = tuple[tuple[Test, Frame], ...]
# One thing that a term can be, and the conditions under which it is.
Option = tuple[Value, Tests]


@dataclass(eq=False, repr=False)
class Plain(Value):
    """A term that resolves no further: a constant, a container, an operation or a parameter."""

    term: Term
    frame: Frame


@dataclass(eq=False, repr=False)
class Outside(Value):
    """Something of another library (`torch.cuda`), or an attribute of an unknown (`?.device`)."""

    name: str
    owner: Value | None = None


@dataclass(eq=False, repr=False)
class Result(Value):
    """What a call returned, where the callee cannot be looked into or is a generator."""

    callee: Value
    call: Call
    frame: Frame

    def __post_init__(self) -> None:
        self.name = self.callee.name


@dataclass(eq=False, repr=False)
class Namespace(Value):
    """A module or package of the project."""

    location: str


@dataclass(eq=False, repr=False)
class Function(Value):
    definition: Definition
    closure: Frame | None = None
    receiver: Value | None = None


@dataclass(eq=False, repr=False)
class Class(Value):
    definition: Definition


@dataclass(eq=False, repr=False)
class Instance(Value):
    definition: Definition
    made: tuple[Call, Frame] | None = None
    skip_own: bool = False  # seen through `super()`


ANYTHING = Value()
