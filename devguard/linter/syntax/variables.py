"""Keeps what each variable of one scope holds, while its statements are read in order."""

from typing import NamedTuple

from devguard.linter.syntax.terms import (
    UNBOUND,
    Attr,
    Choice,
    Local,
    Name,
    Op,
    Path,
    Scope,
    Step,
    Term,
    Test,
)


class Point(NamedTuple):
    """A place that control can reach."""

    path: Path
    held: dict[str, Term]


def as_term(path: Path) -> Term:
    return Op("And", tuple(t.term if t.truth else Op("Not", (t.term,)) for t in path))


class Variables:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.held: dict[str, Term] = {}  # `self.x` counts as a variable once it is assigned
        self.path: Path = ()
        self.is_reached = True
        self.steps: list[Step] = scope.steps
        self.log: list[Local] = []
        self.exits: list[Point] = []
        self.loops: list[dict[str, list[Point]]] = []  # each one's breaks and continues
        self.shared: set[str] = set()  # assigned by inner functions, at times unknown
        self._targets: dict[str, Term] = {}

    def read(self, name: str) -> Term:
        return (name not in self.shared and self.held.get(name)) or Name(name)

    def bind(self, name: str, value: Term, at: int, target: Term | None = None) -> None:
        if target:
            self._targets[name] = target
        elif self._targets and name in self.held:
            self.held = {k: v for k, v in self.held.items() if not k.startswith(name + ".")}
        self.held[name] = local = Local(name, value, at, target)
        self.log.append(local)
        if not isinstance(target, Attr):
            self.scope.bindings.setdefault(name, []).append(local)

    def here(self) -> list[Point]:
        return [Point(self.path, self.held.copy())] if self.is_reached else []

    def go(self, point: Point, *tests: Test) -> None:
        self.path, self.held, self.is_reached = point.path + tests, point.held.copy(), True

    def _earlier(self, name: str) -> Term:
        """What the name means where this scope has not assigned it."""
        is_function = self.scope.kind in ("def", "lambda")
        return self._targets.get(name) or (UNBOUND if is_function else Name(name))

    def merge(self, points: list[Point], shared: int, at: int) -> dict[str, Term]:
        """The variables where these points meet. Their paths start with `shared` equal tests."""
        merged = points[0].held.copy()
        differing = [point.held for point in points[1:] if point.held != merged]
        for name in {n: None for held in differing for n in (*held, *merged)}:
            first = merged.get(name)
            if any(held.get(name) is not first for held in differing):
                arms = [(p.path[shared:], p.held.get(name) or self._earlier(name)) for p in points]
                merged[name] = Local(name, Choice(arms), at, self._targets.get(name))
        return merged

    def join(self, points: list[Point], before: Path, at: int, is_all: bool) -> None:
        """Goes on from any of the points. Unless `is_all`, some other branch has jumped away."""
        self.is_reached = bool(points)
        if len(points) == 1:
            self.path, self.held = points[0]
        elif points:
            self.held = self.merge(points, len(before), at)
            ways = tuple(as_term(point.path[len(before) :]) for point in points if not is_all)
            self.path = (*before, Test(Op("Or", ways), True)) if ways else before

    def open_loop(self, at: int) -> dict[str, Term]:
        """Makes each variable a choice, to which `close_loop` adds what a later round leaves."""
        self.held = {
            name: Local(name, Choice([((), term)]), at, self._targets.get(name))
            for name, term in self.held.items()
        }
        self.loops.append({"break": [], "continue": [], "return": []})
        return self.held.copy()

    def close_loop(self, heads: dict[str, Term], ends: list[Point]) -> None:
        for name, head in heads.items():
            assert isinstance(head, Local)
            assert isinstance(head.value, Choice)
            later = {end.held.get(name, head): None for end in ends}
            head.value.arms += [((), term) for term in later if term is not head]

    def drop_heads(self, heads: dict[str, Term]) -> None:
        """A variable that the loop left alone is what it was before."""
        for name, head in heads.items():
            arms = [*next(iter(head.parts())).parts()]
            if len(arms) == 1 and self.held.get(name) is head:
                self.held[name] = arms[0]

    def interrupted(self, before: Point, since: int, at: int) -> Point:
        """The variables if an exception comes anywhere after `before`."""
        arms: dict[str, list[tuple[Path, Term]]] = {}
        for local in self.log[since:]:
            first = before.held.get(local.name) or self._earlier(local.name)
            arms.setdefault(local.name, [((), first)]).append(((), local))
        changed = {n: Local(n, Choice(a), at, self._targets.get(n)) for n, a in arms.items()}
        return Point(before.path, before.held | changed)
