"""What libcst's visitors learn from one unit: its scopes, and terms for the values in them.

A term is an expression in which each local name is linked to what was assigned to it on the way.
Terms compare by identity, and say nothing about other units: `resolver.py` does that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field


class Term:
    """The base of all terms. A bare instance is a value that nothing is known about."""


@dataclass(eq=False, repr=False)
class Const(Term):
    value: str | int | float | None


@dataclass(eq=False, repr=False)
class Free(Term):
    """A name from an enclosing function, the module or the builtins."""

    name: str


@dataclass(eq=False, repr=False)
class Imported(Term):
    module: str  # with its leading dots
    name: str  # empty for the module itself


@dataclass(eq=False, repr=False)
class Param(Term):
    name: str
    scope: int
    position: int  # -1 when it can only be passed by keyword
    star: str = ""
    annotation: Term | None = None
    default: Term | None = None


@dataclass(eq=False, repr=False)
class Local(Term):
    """One binding of a local name."""

    name: str
    value: Term
    depth: int = 0
    # How many calls its scope had made when the name got this value, and when it got another.
    born: int = 0
    died: int | None = None
    tensor_uses: tuple[Path, ...] = ()  # where it is used as only a tensor can be


@dataclass(eq=False, repr=False)
class Attr(Term):
    base: Term
    name: str


@dataclass(eq=False, repr=False)
class Index(Term):
    base: Term
    key: Term


@dataclass(eq=False, repr=False)
class Items(Term):
    """A tuple, list, set or dict, written out or built by a comprehension."""

    kind: str
    values: tuple[Term, ...]
    keys: tuple[Term, ...] = ()


@dataclass(eq=False, repr=False)
class Op(Term):
    """An operator by its libcst name, or "each" (an element of), "star", "text" (an f-string)."""

    name: str
    operands: tuple[Term, ...] = ()


@dataclass(eq=False, repr=False)
class Test:
    """A condition that holds on the way to some code. Loops and `try` blocks count as `Op`s."""

    term: Term
    truth: bool = True


Path = tuple[Test, ...]


@dataclass(eq=False, repr=False)
class Choice(Term):
    arms: tuple[tuple[Path, Term], ...]


@dataclass(eq=False, repr=False)
class Def(Term):
    """A function, lambda or class defined in this unit."""

    scope: int


@dataclass(eq=False, repr=False)
class Where:
    """What surrounds a piece of code."""

    scope: int
    path: Path = ()
    contexts: tuple[Term, ...] = ()  # the `with` items, outermost first
    protected_by: tuple[int, ...] = ()  # the `try` statements whose `finally` will run
    finally_of: int = 0


@dataclass(eq=False, repr=False)
class Call(Term):
    func: Term
    args: tuple[Term, ...]
    keywords: dict[str, Term]  # `**more` is among the args, as a "star"
    at: int  # the offset of its parenthesis
    where: Where
    obstacle: str = ""  # why its statement cannot simply be put inside a `with`

    def argument(self, position: int, *names: str) -> Term | None:
        for name in names:
            if name in self.keywords:
                return self.keywords[name]
        return self.args[position] if 0 <= position < len(self.args) else None

    @property
    def arguments(self) -> tuple[Term, ...]:
        return (*self.args, *self.keywords.values())


@dataclass(eq=False, repr=False)
class Store:
    """An assignment that outlives its function: to a global, an attribute or an item."""

    target: Term
    value: Term
    at: int  # the offset of its `=`
    where: Where


@dataclass(eq=False, repr=False)
class Scope:
    """Scope 0 is the unit's own top level. In a `def` unit, scope 1 is that function."""

    kind: str  # "top", "def", "lambda" or "class"
    name: str = ""
    parent: int = 0
    at: int = 0
    is_async: bool = False
    params: list[Param] = field(default_factory=list)
    decorators: list[Term] = field(default_factory=list)  # outermost first
    bases: list[Term] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # in the order that they run
    stores: list[Store] = field(default_factory=list)
    returns: list[tuple[Path, Term]] = field(default_factory=list)
    yields: list[tuple[Where, int, Term]] = field(default_factory=list)  # with a rough offset
    names: dict[str, Term] = field(default_factory=dict)  # each name's last value
    attributes: dict[str, list[tuple[Path, Term]]] = field(default_factory=dict)  # of `self`
    error: tuple[str, int] | None = None  # why the unit could not be parsed, and the row


UNKNOWN = Term()
NUMBER = Op("number")
ARITHMETIC = frozenset(
    ("Add", "Subtract", "Multiply", "Divide", "Power", "Minus", "MatrixMultiply")
)


def bare(term: Term) -> Term:
    """The term behind any local names."""
    while isinstance(term, Local):
        term = term.value
    return term


def alternatives(term: Term) -> list[Term]:
    """The terms behind any local names and branches."""
    term = bare(term)
    if not isinstance(term, Choice):
        return [term]
    return [each for each in walk(term, (Local, Choice)) if not isinstance(each, Local | Choice)]


def children(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Local):
        return (term.value,)
    if isinstance(term, Attr):
        return (term.base,)
    if isinstance(term, Call):
        return (term.func, *term.arguments)
    if isinstance(term, Index):
        return (term.base, term.key)
    if isinstance(term, Items):
        return term.keys + term.values
    if isinstance(term, Choice):
        return tuple(value for _, value in term.arms)
    return term.operands if isinstance(term, Op) else ()


def walk(term: Term, through: tuple[type[Term], ...] = (Term,)) -> Iterator[Term]:
    """The term and, once each, all that it is made from."""
    seen, stack = {term}, [term]
    while stack:
        term = stack.pop()
        yield term
        if isinstance(term, through):
            for child in reversed(children(term)):
                if child not in seen:
                    seen.add(child)
                    stack.append(child)


def last_name(term: Term) -> str:
    """`c` for `a.b.c`, `c` or `c(...)`."""
    if isinstance(term, Call):
        return last_name(term.func)
    return term.name if isinstance(term, Attr | Free | Local | Param | Imported) else ""


def is_starred(term: Term) -> bool:
    return isinstance(term, Op) and term.name == "star"


def spelling(term: Term) -> str:
    """The term roughly as it is written, for messages."""
    match term:
        case Attr():
            return f"{spelling(term.base)}.{term.name}"
        case Index():
            return f"{spelling(term.base)}[...]"
        case Call():
            shown = [*map(spelling, term.args[:1]), *["..."] * (len(term.args) > 1)]
            return f"{spelling(term.func)}({', '.join(shown)})"
        case Const():
            return repr(term.value)
        case Choice():
            return " or ".join(spelling(value) for _, value in term.arms)
    return last_name(term) or "..."
