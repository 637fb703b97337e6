"""Tracks what each local name holds while the visitor walks through one scope."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from devguard.analysis.syntax.facts import (
    Attr,
    Choice,
    Const,
    Free,
    Local,
    Op,
    Path,
    Scope,
    Store,
    Term,
    Test,
    Where,
    bare,
)

# Deeper terms and longer paths are cut short, so that time and memory grow only with the code.
MAX_DEPTH = 80
_MAX_PATH = 64


@dataclass
class Branch:
    """How one arm of an `if`, a loop or a `try` ended."""

    path: Path = ()
    names: dict[str, Local] = field(default_factory=dict)
    left: bool = False  # by `return`, `raise`, `break` or `continue`


@dataclass
class _Loop:
    copies: dict[str, Local] = field(default_factory=dict)  # of constants from before the loop
    jumps: list[Branch] = field(default_factory=list)
    first_layer: int = 0


class Flow:
    def __init__(self, scope: Scope, index: int, receiver: str = "") -> None:
        self.scope = scope
        self.where = Where(index)
        self.names: dict[str, Local] = {}
        self.declared_outside: set[str] = set()
        self.left = False
        self.obstacle = ""
        self._receiver = receiver  # `self`, whose attributes are tracked like local names
        self._attributes: set[str] = set()
        self._free: dict[str, Free] = {}
        # For each open branch, the names that it bound and what they held before.
        self._replaced: list[dict[str, Local | None]] = [{}]
        self._loops: list[_Loop] = []
        self._depth = 0

    def start_statement(self) -> None:
        self.obstacle, self._depth = "", 0

    def lookup(self, name: str, nesting: int = 0) -> Term:
        local = self.names.get(name)
        if local is None:
            return self._free.get(name) or self._free.setdefault(name, Free(name))
        self._depth = max(self._depth, local.depth + nesting)
        if self._loops and isinstance(bare(local), Const) and name not in self._bound_in_loop():
            # A later pass may see another value; `loop` corrects this copy if so.
            return self._loops[-1].copies.setdefault(name, Local(name, local, local.depth + 1))
        return local

    def assign(self, name: str, value: Term, at: int = 0) -> None:
        if self.scope.kind in ("top", "class") or name in self.declared_outside:
            self.scope.stores.append(Store(Free(name), value, at, self.where))
        self.bind(name, value)

    def store(self, target: Term, value: Term, at: int) -> None:
        self.scope.stores.append(Store(target, value, at, self.where))
        owner = target.base if isinstance(target, Attr) else None
        if isinstance(target, Attr) and isinstance(owner, Local) and owner.name == self._receiver:
            self._attributes.add(target.name)
            self.bind(f"{owner.name}.{target.name}", value)

    def bind(self, name: str, value: Term) -> None:
        old, now = self.names.get(name), len(self.scope.calls)
        if old and old.died is None:
            old.died = now
        self._replaced[-1].setdefault(name, old)
        if self._depth >= MAX_DEPTH:
            value, self._depth = Term(), 0
        self.names[name] = Local(name, value, self._depth + 1, now)

    def note_tensor(self, local: Local) -> None:
        path = self.where.path
        if path not in local.tensor_uses:
            local.tensor_uses = (*local.tensor_uses[:7], path)

    def assume(self, test: Test) -> None:
        self._take((*self.where.path[:_MAX_PATH], test))

    def _take(self, path: Path) -> None:
        old = self.where
        self.where = Where(old.scope, path, old.contexts, old.protected_by, old.finally_of)

    def leave(self, value: Term) -> None:
        """A `return`, or the end of the body."""
        self.scope.returns.append((self.where.path, value))
        for name in sorted(self._attributes):
            if local := self.names.get(f"{self._receiver}.{name}"):
                self.scope.attributes.setdefault(name, []).append((self.where.path, local))
        self.left = True

    @contextmanager
    def branch(self, *tests: Test) -> Iterator[Branch]:
        """Reads one arm, then forgets it until `merge`."""
        result, where, left = Branch(), self.where, self.left
        self._replaced.append({})
        for test in tests:
            self.assume(test)
        yield result
        result.path, result.left = self.where.path, self.left
        for name, old in self._replaced.pop().items():
            result.names[name] = self.names.pop(name)
            if old:
                self.names[name] = old
        self.where, self.left = where, left

    def merge(self, branches: list[Branch]) -> None:
        """Goes on after arms of which exactly one ran."""
        live = [branch for branch in branches if not branch.left]
        for branch in branches:
            if branch.left:
                self.scope.names |= branch.names  # an inner function may still read them
        if not live:
            self.left = True
            return
        shared = len(self.where.path)
        for name in {name: None for branch in live for name in branch.names}:
            arms = tuple((b.path[shared:], b.names.get(name) or self._earlier(name)) for b in live)
            self._depth = max(getattr(value, "depth", 0) for _, value in arms)
            self.bind(name, Choice(arms) if len(arms) > 1 else arms[0][1])
        if len(live) == 1:
            self._take(live[0].path)
        elif len(live) < len(branches):
            self.assume(Test(Op("stayed")))

    def _earlier(self, name: str) -> Term:
        owner, _, attribute = name.partition(".")
        if attribute and name not in self.names:
            return Attr(self.lookup(owner), attribute)
        return self.lookup(name)

    @contextmanager
    def loop(self, *tests: Test) -> Iterator[None]:
        where, loop = self.where, _Loop(first_layer=len(self._replaced))
        returns = len(self.scope.returns)
        self._loops.append(loop)
        with self.branch(Test(Op("loop")), *tests) as body:
            yield
        self._loops.pop()
        passes = [body, *loop.jumps]
        for name, copy in loop.copies.items():
            if any(name in each.names for each in passes):
                copy.value = Choice((((), copy.value), ((), Term())))
        # A search that ends without leaving early has found no element that passed its tests.
        start = len(where.path) + 1 + len(tests)
        not_broken = [_never(jump.path[start:]) for jump in loop.jumps[:4]]
        self.merge([*passes, Branch((*where.path, *not_broken))])
        self.where = where
        for path, _ in self.scope.returns[returns:][:4]:
            self.assume(_never(path[start:]))

    def jump(self) -> None:
        """A `break` or `continue`: what this pass has bound is still there after the loop."""
        if self._loops:
            names = {name: self.names[name] for name in self._bound_in_loop()}
            self._loops[-1].jumps.append(Branch(self.where.path, names))
        self.left = True

    def _bound_in_loop(self) -> Mapping[str, object]:
        return ChainMap(*self._replaced[self._loops[-1].first_layer :])


def _never(path: Path) -> Test:
    held = tuple(test.term if test.truth else Op("Not", (test.term,)) for test in path)
    return Test(Op("And", held) if held else Term(), truth=False)
