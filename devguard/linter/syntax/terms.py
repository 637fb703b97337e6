"""What a unit is read into: terms for its expressions, and steps for the order in which they run.

A local variable is replaced by what was assigned to it, so terms form a graph that is shared, and
that has cycles round loops. Offsets count from the start of the unit.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


class Term:
    __slots__ = ()

    def parts(self) -> Iterable[Term]:
        return ()


class Test(NamedTuple):
    term: Term
    truth: bool
    is_forced: bool = False  # the other outcome raises


Path = tuple[Test, ...]  # the conditions under which a point of a scope is reached


@dataclass(slots=True, eq=False)
class Const(Term):
    value: object


@dataclass(slots=True, eq=False)
class Name(Term):
    """A global, a builtin, or a variable of an enclosing function."""

    name: str


@dataclass(slots=True, eq=False)
class Param(Term):
    name: str
    kind: str  # "" by position or name, "=" by name only, "*" or "**"
    default: Term | None
    annotation: Term | None


@dataclass(slots=True, eq=False)
class Local(Term):
    """One binding of a variable. `target` is set if it outlives the call: `self.x`, or a global."""

    name: str
    value: Term
    at: int
    target: Term | None = None

    def parts(self) -> Iterable[Term]:
        return (self.value,)


@dataclass(slots=True, eq=False)
class Import(Term):
    """`from module import name`, or with no name the module. `import a.b` gives `a`."""

    module: str
    name: str = ""
    loads: str = ""  # `a.b`


@dataclass(slots=True, eq=False)
class Attr(Term):
    base: Term
    name: str

    def parts(self) -> Iterable[Term]:
        return (self.base,)


@dataclass(slots=True, eq=False)
class Index(Term):
    base: Term
    key: Term

    def parts(self) -> Iterable[Term]:
        return self.base, self.key


@dataclass(slots=True, eq=False)
class Op(Term):
    """Named as libcst names the operator, or one of the constants below."""

    name: str
    operands: tuple[Term, ...] = ()

    def parts(self) -> Iterable[Term]:
        return self.operands


ITEM = "item"  # any one item of the operand
STAR = "*"  # `*operand` or `**operand`
ENTERED = "entered"  # what `with operand as` binds
FORMAT = "format"
AWAIT = "await"
SLICE = "slice"
FOUND = "found"  # a loop left early; the operands are the conditions of its exits
RAISED = "raised"  # a handler was entered; the operand is the class that it names
OPAQUE = Op("opaque")
UNBOUND = Op("unbound")
NONE = Const(None)


@dataclass(slots=True, eq=False)
class Items(Term):
    kind: str  # "tuple", "list", "set" or "dict"
    items: list[Term]
    keys: list[Term] = field(default_factory=list)

    def parts(self) -> Iterable[Term]:
        return *self.items, *self.keys


@dataclass(slots=True, eq=False)
class Choice(Term):
    arms: list[tuple[Path, Term]]

    def parts(self) -> Iterable[Term]:
        return [term for _, term in self.arms]


@dataclass(slots=True, eq=False)
class Statement:
    start: int
    parent: Statement | None
    kind: str  # libcst's name for it
    block: list[Statement]  # itself and its siblings
    path: Path
    end: int = 0
    shares_line: bool = False
    suspends: bool = False  # it holds a `yield` or an `await`


@dataclass(slots=True, eq=False)
class Call(Term):
    func: Term
    args: list[Term]
    keywords: dict[str, Term]
    spread: list[Term]  # each `**mapping`
    start: int
    end: int
    path: Path
    statement: Statement | None
    is_nested: bool = False  # in a comprehension, a conditional expression or after `and` or `or`
    is_decorator: bool = False

    @property
    def arguments(self) -> list[Term]:
        return [*self.args, *self.keywords.values(), *self.spread]

    def parts(self) -> Iterable[Term]:
        return self.func, *self.args, *self.keywords.values(), *self.spread


@dataclass(slots=True, eq=False)
class Define(Term):
    """A function, lambda or class, before its decorators."""

    scope: Scope

    def parts(self) -> Iterable[Term]:
        return self.scope.header


@dataclass(slots=True, eq=False)
class Store(Term):
    """An assignment to an attribute, an item, or a name of another scope."""

    target: Term
    value: Term
    start: int
    end: int
    path: Path

    def parts(self) -> Iterable[Term]:
        return self.target, self.value


@dataclass(slots=True, eq=False)
class Jump(Term):
    kind: str  # "return", "yield", "raise", "break" or "continue"
    value: Term
    path: Path

    def parts(self) -> Iterable[Term]:
        return (self.value,)


class If(NamedTuple):
    test: Term
    then: list[Step]
    otherwise: list[Step]


class Loop(NamedTuple):
    over: Term | None  # None for `while`, whose body starts with its test
    body: list[Step]
    otherwise: list[Step]
    found: Term


@dataclass(slots=True, eq=False)
class With(Term):
    context: Term
    start: int
    end: int
    body: list[Step]
    path: Path

    def parts(self) -> Iterable[Term]:
        return (self.context,)


class Try(NamedTuple):
    body: list[Step]
    handlers: list[list[Step]]
    otherwise: list[Step]
    final: list[Step]


Step = Call | Jump | If | Loop | With | Try


@dataclass(eq=False)
class Scope:
    kind: str  # "top" for the unit itself, "def", "lambda" or "class"
    name: str
    parent: Scope | None
    number: int
    start: int = 0  # of its `def` or `class`
    end: int = 0
    is_async: bool = False
    params: list[Param] = field(default_factory=list)
    bases: list[Term] = field(default_factory=list)
    decorators: list[Call] = field(default_factory=list)  # innermost first
    define: Term = OPAQUE
    steps: list[Step] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    returns: list[Jump] = field(default_factory=list)
    yields: list[Jump] = field(default_factory=list)
    withs: list[With] = field(default_factory=list)
    others: list[Term] = field(default_factory=list)  # conditions, and values that are dropped
    # Each attribute of a variable that is read whenever its statement is reached by this path.
    sure_reads: list[tuple[Attr, Statement, Path]] = field(default_factory=list)
    bindings: dict[str, list[Term]] = field(default_factory=dict)
    final: dict[str, Term] = field(default_factory=dict)  # its variables when it ends
    captured: dict[str, Term] = field(default_factory=dict)  # its parent's, where it is defined
    declared: dict[str, str] = field(default_factory=dict)  # "global" or "nonlocal", by name
    fields: list[str] = field(default_factory=list)  # annotated names, in order
    children: list[Scope] = field(default_factory=list)

    @property
    def header(self) -> list[Term]:
        """The terms that are evaluated in the parent, when it is defined."""
        given = [(each.default, each.annotation) for each in self.params]
        return [*self.bases, *(term for pair in given for term in pair if term)]

    @cached_property
    def users(self) -> dict[Term, list[Term]]:
        """Every term of the scope, with the terms that it is a part of."""
        stack: list[Term] = [*self.calls, *self.stores, *self.returns, *self.yields, *self.withs]
        stack += [*self.others, *(term for terms in self.bindings.values() for term in terms)]
        stack += self.final.values() if self.kind in ("top", "class") else ()
        found: dict[Term, list[Term]] = {term: [] for term in stack}
        stack = list(found)
        for term in stack:
            for part in term.parts():
                if part in found:
                    found[part].append(term)
                else:
                    found[part] = [term]
                    stack.append(part)
        return found

    @cached_property
    def named(self) -> dict[str, list[Term]]:
        """Its reads of outer names and of attributes, and its imports, by word."""
        found: dict[str, list[Term]] = {}
        for term in self.users:
            if isinstance(term, Name | Attr | Import):
                found.setdefault(term.name, []).append(term)
        return found


def bare(term: Term) -> Term:
    """Without the variables that it was held in."""
    while True:
        if isinstance(term, Local):
            term = term.value
        elif isinstance(term, Choice) and len(term.arms) == 1:
            term = term.arms[0][1]
        else:
            return term


def is_starred(term: Term) -> bool:
    return isinstance(term, Op) and term.name == STAR


def last_name(term: Term) -> str:
    """`c` for `a.b.c`, and for a variable that holds it."""
    term = bare(term)
    return term.name if isinstance(term, Name | Attr | Import | Param) else ""


def walk(*terms: Term) -> Iterator[Term]:
    """The terms and all that they are made of, each once."""
    seen, queue = set(terms), list(terms)
    for term in queue:
        yield term
        for part in term.parts():
            if part not in seen:
                seen.add(part)
                queue.append(part)


def spelling(term: Term, depth: int = 30) -> str:
    """The term roughly as it is written. Baselines hold these, so the form must not change."""
    match term if depth else OPAQUE:
        case Attr(base, name):
            return f"{spelling(base, depth - 1)}.{name}"
        case Index(base):
            return f"{spelling(base, depth - 1)}[...]"
        case Call(func, args):
            shown = [*(spelling(each, depth // 2) for each in args[:1]), *["..."] * (len(args) > 1)]
            return f"{spelling(func, depth - 1)}({', '.join(shown)})"
        case Const(value):
            return repr(value)
        case Choice(arms):
            return " or ".join(spelling(value, depth // 2) for _, value in arms)
        case Name(name) | Local(name) | Param(name):
            return name
    return "..."


def holds(path: Path) -> Iterator[tuple[Term, bool]]:
    """The simple conditions that are sure to have these outcomes on the path."""
    stack = [(test.term, test.truth) for test in path]
    while stack:
        term, truth = stack.pop()
        term = bare(term)
        if isinstance(term, Op) and term.name == "Not":
            stack.append((term.operands[0], not truth))
        elif isinstance(term, Op) and term.name == ("And" if truth else "Or"):
            stack += [(each, truth) for each in term.operands]
        else:
            yield term, truth


def excludes_none(path: Path, term: Term) -> bool:
    """Whether the path has tested that this very value is not None."""
    wanted = bare(term)
    for test, truth in holds(path):
        if isinstance(test, Op) and test.name == ("IsNot" if truth else "Is"):
            if bare(test.operands[0]) is wanted and test.operands[1] is NONE:
                return True
        elif truth and isinstance(test, Call) and last_name(test.func) == "isinstance":
            if test.args and bare(test.args[0]) is wanted:
                return True
        elif truth and test is wanted:
            return True
    return False
