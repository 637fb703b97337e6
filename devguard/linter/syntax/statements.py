"""Visits libcst's statements, and gives the scopes of a unit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import libcst as cst

from devguard.linter.errors import SourceError
from devguard.linter.syntax import terms
from devguard.linter.syntax.expressions import Expressions, visits
from devguard.linter.syntax.targets import Slot
from devguard.linter.syntax.terms import (
    NONE,
    OPAQUE,
    Call,
    Const,
    If,
    Import,
    Jump,
    Loop,
    Op,
    Scope,
    Statement,
    Step,
    Term,
    Test,
    Try,
    With,
)
from devguard.linter.syntax.variables import Point, as_term

_PRINTER = cst.Module([])


def parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        raise SourceError("invalid syntax", error.raw_line) from None
    except cst.CSTValidationError, cst.CSTLogicError, UnicodeError, SyntaxError:
        raise SourceError("invalid syntax", 1) from None


def read_scopes(text: str, is_indented: bool) -> list[Scope]:
    """The first scope is the unit's own."""
    body: Any = parse("if 1:\n" * is_indented + text).body
    reader = Statements(text)
    reader.block(body[0].body.body if is_indented else body)
    reader.finish()
    return reader.scopes


class Statements(Expressions):
    def block(self, nodes: Sequence[Any], is_inline: bool = False) -> None:
        parent, siblings = self.statement, list[Statement]()
        for line in nodes:
            parts = line.body if type(line) is cst.SimpleStatementLine else (line,)
            for node in parts:
                self.statement = statement = Statement(
                    self.at, parent, type(node).__name__, siblings, self.now.path
                )
                statement.shares_line = len(nodes if is_inline else parts) > 1
                siblings.append(statement)
                _VISITS[type(node)](self, node)
                statement.end = self.at
        self.statement = parent

    def suite(self, node: Any) -> list[Step]:
        now = self.now
        outer, now.steps = now.steps, []
        if node:
            self.block(node.body, isinstance(node, cst.SimpleStatementSuite))
        steps, now.steps = now.steps, outer
        return steps

    def _clause(self, word: str, node: Any) -> list[Step]:
        if node:
            self.skip(word)
        return self.suite(node and node.body)

    def _pass_over(self, node: Any) -> None:
        if node:
            self.skip(_PRINTER.code_for_node(node).strip())

    def visit_Expr(self, node: cst.Expr) -> None:
        if type(term := self.read(node.value)) is not Call:
            self.dropped(term)

    def visit_Pass(self, node: cst.Pass) -> None:
        self.skip("pass")

    def visit_TypeAlias(self, node: cst.TypeAlias) -> None:
        self._pass_over(node)

    def visit_Assign(self, node: cst.Assign) -> None:
        targets = [(self.at, self.target(each.target)) for each in node.targets]
        value = self.read(node.value)
        for start, target in targets:
            self.assign(target, value, start)

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        start, target = self.at, self.target(node.target)
        self.read(node.annotation.annotation)
        if isinstance(target, str):
            self.now.scope.fields.append(target)
        if node.value:
            self.assign(target, self.read(node.value), start)

    def visit_AugAssign(self, node: cst.AugAssign) -> None:
        start, target = self.at, self.target(node.target)
        old = target.term if isinstance(target, Slot) else self.now.read(str(target))
        name = type(node.operator).__name__.removesuffix("Assign")
        self.assign(target, Op(name, (old, self.read(node.value))), start)

    def visit_Del(self, node: cst.Del) -> None:
        self.skip("del")
        target = self.target(node.target)
        for name in target if isinstance(target, list) else [target]:
            if isinstance(name, str) and self.now.scope.kind == "def":
                self.now.bind(name, terms.UNBOUND, self.at)

    def visit_Global(self, node: cst.Global) -> None:
        self.skip(word := type(node).__name__.lower())
        for each in node.names:
            self.skip(each.name.value)
            if self.now.scope.kind != "top":
                self.now.scope.declared[each.name.value] = word

    visit_Nonlocal = visit_Global

    def _dotted(self, node: Any) -> str:
        if isinstance(node, cst.Attribute):
            return f"{self._dotted(node.value)}.{self._dotted(node.attr)}"
        if node:
            self.skip(node.value)
        return str(node.value) if node else ""

    def _aliases(self, nodes: Sequence[cst.ImportAlias]) -> Iterator[tuple[str, str]]:
        for each in nodes:
            name = self._dotted(each.name)
            self.skip("as" if each.asname else "")
            yield name, self._dotted(each.asname and each.asname.name)

    def visit_Import(self, node: cst.Import) -> None:
        self.skip("import")
        for name, alias in self._aliases(node.names):
            top = name.partition(".")[0]
            self.assign(alias or top, Import(name if alias else top, "", name), self.at)

    def visit_ImportFrom(self, node: cst.ImportFrom) -> None:
        self.skip("from")
        module = "." * len(node.relative) + self._dotted(node.module)
        self.skip("import")
        names = [("*", "")] if isinstance(node.names, cst.ImportStar) else self._aliases(node.names)
        for name, alias in names:
            self.assign(alias or name, Import(module, name, module), self.at)

    def visit_LazyImport(self, node: Any) -> None:
        self.skip("lazy")
        self.visit_Import(node)

    def visit_LazyImportFrom(self, node: Any) -> None:
        self.skip("lazy")
        self.visit_ImportFrom(node)

    def visit_Return(self, node: cst.Return) -> None:
        self.skip("return")
        self.leave("return", self.read(node.value) if node.value else NONE)

    def visit_Raise(self, node: cst.Raise) -> None:
        self.skip("raise")
        value = self.read(node.exc) if node.exc else NONE
        if node.cause:
            self.skip("from")
            self.read(node.cause.item)
        self.leave("raise", value)

    def visit_Break(self, node: cst.Break) -> None:
        self.skip(word := type(node).__name__.lower())
        self.leave(word, NONE)

    visit_Continue = visit_Break

    def visit_Assert(self, node: cst.Assert) -> None:
        self.skip("assert")
        test, now = self.dropped(self.read(node.test)), self.now
        failing: list[Step] = []
        if message := node.msg:
            failing = self._under(Test(test, False), lambda: self.read(message))[1]
        now.steps.append(If(test, [], [*failing, Jump("raise", NONE, now.path)]))
        now.path += (Test(test, True, True),)

    def _branch(self, test: Term, then: Callable[[], list[Step]], otherwise: Any) -> None:
        """`otherwise` is called, unless there is no such branch."""
        now, ends, blocks = self.now, list[Point](), list[list[Step]]()
        start, was_reached = Point(now.path, now.held), now.is_reached
        for truth, read in ((True, then), (False, otherwise)):
            now.go(start, Test(test, truth))
            blocks.append(read() if read else [])
            ends += [Point(now.path, now.held)] if now.is_reached else []
        now.steps.append(If(test, *blocks))
        depth = len(start.path)
        if len(ends) == 1 and _raises(blocks[ends[0].path[depth].truth]):
            path = ends[0].path
            forced = (*start.path, path[depth]._replace(is_forced=True), *path[depth + 1 :])
            ends = [Point(forced, ends[0].held)]
        is_all = len(ends) == 2 and all(
            test.is_forced for end in ends for test in end.path[depth + 1 :]
        )
        now.join(ends, start.path, self.at, is_all)
        now.is_reached &= was_reached

    def _as_block(self, read: Callable[[], None]) -> list[Step]:
        now = self.now
        outer, now.steps = now.steps, []
        read()
        steps, now.steps = now.steps, outer
        return steps

    def visit_If(self, node: cst.If) -> None:
        self.skip("if")
        test, rest = self.dropped(self.read(node.test)), node.orelse

        def otherwise() -> list[Step]:
            if isinstance(rest, cst.If):
                return self._as_block(lambda: self.visit_If(rest))
            return self._clause("else", rest)

        self._branch(test, lambda: self.suite(node.body), rest and otherwise)

    def visit_Match(self, node: cst.Match) -> None:
        self.skip("match")
        self._cases(self.dropped(self.read(node.subject)), node.cases)

    def _cases(self, subject: Term, cases: Sequence[cst.MatchCase]) -> None:
        case = cases[0]
        self.skip("case")
        self._pass_over(case.pattern)
        test = self._matches(subject, case.pattern)
        if case.guard:
            self.skip("if")
            test = Op("And", (test, self.dropped(self.read(case.guard))))

        def otherwise() -> list[Step]:
            return self._as_block(lambda: self._cases(subject, cases[1:]))

        self._branch(test, lambda: self.suite(case.body), cases[1:] and otherwise)

    def _matches(self, subject: Term, pattern: Any) -> Term:
        if isinstance(pattern, cst.MatchOr):
            return Op("Or", tuple(self._matches(subject, p.pattern) for p in pattern.patterns))
        if isinstance(pattern, cst.MatchValue) and isinstance(pattern.value, cst.SimpleString):
            return Op("Equal", (subject, Const(pattern.value.raw_value)))
        if isinstance(pattern, cst.MatchAs | cst.MatchStar) and pattern.name:
            self.assign(pattern.name.value, subject, self.at)
        for child in pattern.children:
            self._matches(Op(terms.ITEM, (subject,)), child)
        return Const(True) if isinstance(pattern, cst.MatchAs) and not pattern.pattern else OPAQUE

    def visit_For(self, node: cst.For) -> None:
        self._asynchronous(node)
        self.skip("for")
        start, target = self.at, self.target(node.target)
        self.skip("in")
        over = self.read(node.iter)
        item = self.dropped(Op(terms.ITEM, (over,)))
        self._loop(node, over, lambda: self.assign(target, item, start))

    def visit_While(self, node: cst.While) -> None:
        def begin() -> None:
            self.skip("while")
            test = self.dropped(self.read(node.test))
            self.now.steps.append(If(test, [], [Jump("exhaust", NONE, self.now.path)]))

        self._loop(node, None, begin)

    def _loop(self, node: Any, over: Term | None, begin: Callable[[], None]) -> None:
        now = self.now
        before, was_reached = now.path, now.is_reached
        heads = now.open_loop(self.at)
        body = self._as_block(begin)
        body += self.suite(node.body)
        jumps = now.loops.pop()
        ends = now.here() + jumps["continue"]
        now.close_loop(heads, ends)
        exits = [point.path[len(before) :] for point in jumps["break"] + jumps["return"]]
        found = Op(terms.FOUND, tuple(as_term(path) for path in exits if path))
        # What the body binds for the first time may be missing after the loop.
        fresh = [Point(before, heads), *(Point(before, end.held | heads) for end in ends)]
        now.go(Point(before, now.merge(fresh, len(before), self.at)), Test(found, False))
        otherwise = self._clause("else", node.orelse)
        now.steps.append(Loop(over, body, otherwise, found))
        now.join(now.here() + jumps["break"], before, self.at, not jumps["return"])
        now.drop_heads(heads)
        now.is_reached &= was_reached
        if now.loops:
            now.loops[-1]["return"] += jumps["return"]

    def _asynchronous(self, node: Any) -> None:
        if node.asynchronous:
            self.skip("async")
            self._suspend()

    def visit_With(self, node: cst.With) -> None:
        self._asynchronous(node)
        self.skip("with")
        self.skip("(" if isinstance(node.lpar, cst.LeftParen) else "")
        now = self.now
        outer = now.steps
        for item in node.items:
            start, context = self.at, self.read(item.item)
            step = With(context, start, self.at, [], now.path)
            now.steps.append(step)
            now.scope.withs.append(step)
            now.steps = step.body
            if item.asname:
                self.skip("as")
                self.assign(self.target(item.asname.name), Op(terms.ENTERED, (context,)), start)
        now.steps += self.suite(node.body)
        now.steps = outer

    def visit_Try(self, node: cst.Try) -> None:
        self.skip("try")
        now = self.now
        start, since = Point(now.path, now.held.copy()), len(now.log)
        body = self.suite(node.body)
        done, failed = now.here(), now.interrupted(start, since, self.at)
        ends, handlers = list[Point](), []
        for handler in node.handlers:
            self.skip("except")
            caught = (self.dropped(self.read(handler.type)),) if handler.type else ()
            now.go(failed, Test(Op(terms.RAISED, caught), True))
            if handler.name:
                self.skip("as")
                self.assign(self.target(handler.name.name), OPAQUE, self.at)
            handlers.append(self.suite(handler.body))
            ends += now.here()
        now.go(done[0] if done else failed)
        now.is_reached = bool(done)
        otherwise = self._clause("else", node.orelse)
        now.join(now.here() + ends, start.path, self.at, True)
        final = self._finally(node.finalbody, start, since) if node.finalbody else []
        now.steps.append(Try(body, handlers, otherwise, final))

    visit_TryStar = visit_Try

    def _finally(self, node: cst.Finally, start: Point, since: int) -> list[Step]:
        """It also runs after an exception, but what follows it does not."""
        now = self.now
        ends, failed = now.here(), now.interrupted(start, since, self.at)
        now.go(failed)
        steps = self._clause("finally", node)
        assigned = {n: term for n, term in now.held.items() if term is not failed.held.get(n)}
        now.is_reached &= bool(ends)
        if ends:
            now.path, now.held = ends[0].path, ends[0].held | assigned
        return steps

    def _decorators(self, node: Any) -> list[tuple[Term, int, int]]:
        found = []
        for each in node.decorators:
            self.skip("@")
            found.append((self.at - 1, self.read(each.decorator), self.at))
        return [(term, start, end) for start, term, end in reversed(found)]

    def _define(self, scope: Scope, start: int, decorators: list[tuple[Term, int, int]]) -> None:
        term, scope.start = scope.define, start
        for func, begin, end in decorators:
            call = Call(func, [term], {}, [], begin, end, self.now.path, None, is_decorator=True)
            scope.decorators.append(term := self.add(call))
        self.assign(scope.name, term, start)

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        decorators, start = self._decorators(node), self.at
        self.skip("async" if node.asynchronous else "")
        self.skip("def")
        self.skip(node.name.value)
        self._pass_over(node.type_parameters)
        self.skip("(")
        params = self.parameters(node.params)
        if node.returns:
            self.read(node.returns.annotation)
        with self.scope("def", node.name.value, params) as scope:
            scope.is_async = bool(node.asynchronous)
            self.now.steps += self.suite(node.body)
        self._define(scope, start, decorators)

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        decorators, start = self._decorators(node), self.at
        self.skip("class")
        self.skip(node.name.value)
        self._pass_over(node.type_parameters)
        self.skip("(" if node.bases else "")
        bases = [self.read(each.value) for each in node.bases]
        for each in node.keywords:
            self.skip(each.keyword.value if each.keyword else "")
            self.dropped(self.read(each.value))
        with self.scope("class", node.name.value, []) as scope:
            scope.bases = bases
            self.now.steps += self.suite(node.body)
        self._define(scope, start, decorators)


def _raises(steps: list[Step]) -> bool:
    return bool(steps) and isinstance(steps[-1], Jump) and steps[-1].kind == "raise"


_VISITS = visits(Statements)
