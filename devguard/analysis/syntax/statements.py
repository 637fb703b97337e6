"""The libcst visitor that reads one unit into scopes. It imports libcst, so import it late."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import libcst as cst

from devguard.analysis.syntax.expressions import ExpressionVisitor
from devguard.analysis.syntax.facts import (
    NUMBER,
    UNKNOWN,
    Const,
    Def,
    Imported,
    Index,
    Op,
    Param,
    Scope,
    Term,
    Test,
    last_name,
)
from devguard.analysis.syntax.flow import Branch, Flow
from devguard.analysis.syntax.marks import Marked
from devguard.analysis.syntax.quick_nodes import skip_checks
from devguard.errors import SourceError

skip_checks()


def parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        raise SourceError("invalid syntax", error.raw_line) from None
    except (cst.CSTValidationError, cst.CSTLogicError, SyntaxError, ValueError) as error:
        raise SourceError(f"invalid syntax: {error}", 1) from None


def read_unit(marked: Marked, in_class: bool) -> list[Scope]:
    visitor = UnitVisitor(marked, in_class)
    first_line = "if 1:\n" if in_class else "\n"
    try:
        body = parse(f"{first_line}{marked.text}\n").body
    except SourceError:  # the marks move rows, so let the error come from the text as written
        parse(f"{first_line}{marked.original}\n")
        raise
    visitor.run(body[0].body.body if in_class and isinstance(body[0], cst.If) else body)
    visitor.scopes[0].names |= visitor.flow.names
    return visitor.scopes


class UnitVisitor(ExpressionVisitor):
    """Driven by `run`: libcst's own traversal copies every node, and is thirty times slower."""

    def __init__(self, marked: Marked, in_class: bool) -> None:
        super().__init__(marked)
        self._in_class = in_class
        self._tries = 0

    def run(self, statements: Sequence[cst.CSTNode]) -> None:
        for statement in statements:
            self.flow.start_statement()
            getattr(self, f"visit_{type(statement).__name__}")(statement)

    def _header(self, node: cst.BaseExpression) -> Term:
        calls = self.flow.scope.calls
        first, term = len(calls), self.read(node)
        for call in calls[first:]:
            call.obstacle = "it is in the header of a compound statement"
        return term

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> None:
        self._simple(node.body)

    def _simple(self, statements: Sequence[cst.BaseSmallStatement]) -> None:
        calls = self.flow.scope.calls
        for statement in statements:
            first = len(calls)
            self.run([statement])
            subscripts = sum(isinstance(call.func, Index) for call in calls[first:])
            shares = len(statements) > 1 or subscripts > 1
            obstacle = self.flow.obstacle or ("it shares its line" if shares else "")
            for call in calls[first:] if obstacle else ():
                call.obstacle = obstacle

    def _block(self, suite: cst.BaseSuite) -> None:
        if isinstance(suite, cst.SimpleStatementSuite):
            self._simple(suite.body)
        else:
            self.run(suite.body)

    def visit_Expr(self, node: cst.Expr) -> None:
        for item in (
            self.marked.unfold(node.value.value) if isinstance(node.value, cst.Name) else ()
        ):
            if item.endswith("="):
                self.flow.assign(item[:-1], NUMBER)
            else:
                self.read_folded(item)
        self.read(node.value)

    def visit_Assign(self, node: cst.Assign) -> None:
        value = self.read(node.value)
        for target in node.targets:
            self.assign(target.target, value, self.marked.offset(target.whitespace_before_equal))

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        if node.value and isinstance(node.equal, cst.AssignEqual):
            at = self.marked.offset(node.equal.whitespace_before)
            self.assign(node.target, self.read(node.value), at)

    def visit_AugAssign(self, node: cst.AugAssign) -> None:
        value = Op("Add", (self.read(node.target), self.read(node.value)))
        if isinstance(node.target, cst.Name):
            self.flow.bind(node.target.value, value)

    def visit_Del(self, node: cst.Del) -> None:
        target = node.target
        for each in (
            [e.value for e in target.elements] if isinstance(target, cst.Tuple) else [target]
        ):
            if isinstance(each, cst.Name) and self.flow.scope.kind == "def":
                self.flow.bind(each.value, Const(None))

    def visit_Return(self, node: cst.Return) -> None:
        self.flow.leave(self.read(node.value) if node.value else Const(None))

    def visit_Raise(self, node: cst.Raise) -> None:
        self.flow.left = True

    def visit_Break(self, node: cst.Break) -> None:
        self.flow.jump()

    def visit_Continue(self, node: cst.Continue) -> None:
        self.flow.jump()

    def visit_Assert(self, node: cst.Assert) -> None:
        calls = self.flow.scope.calls
        first, test = len(calls), self.read(node.test)
        if any("device" in last_name(call) for call in calls[first:]):
            self.flow.assume(Test(test))

    def visit_Global(self, node: cst.Global) -> None:
        self.flow.declared_outside.update(item.name.value for item in node.names)

    def visit_Import(self, node: cst.Import) -> None:
        for alias in node.names:
            module = alias.evaluated_name
            bound = alias.evaluated_alias or module.partition(".")[0]
            self.flow.bind(bound, Imported(module if alias.asname else bound, ""))

    def visit_ImportFrom(self, node: cst.ImportFrom) -> None:
        module = cst.ImportAlias(node.module).evaluated_name if node.module else ""
        for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
            origin = Imported("." * len(node.relative) + module, alias.evaluated_name)
            self.flow.bind(alias.evaluated_alias or origin.name, origin)

    def visit_If(self, node: cst.If) -> None:
        arm: cst.If | cst.Else | None = node
        branches, failed = [], list[Test]()
        while isinstance(arm, cst.If):
            with self.flow.branch(*failed) as branch:
                test = self._header(arm.test)
            self.flow.merge([replace(branch, path=self.flow.where.path)])  # keeps any `:=`
            with self.flow.branch(*failed, Test(test)) as branch:
                self._block(arm.body)
            branches.append(branch)
            failed = [*failed[-15:], Test(test, False)]
            arm = arm.orelse
        with self.flow.branch(*failed) as branch:
            if arm:
                self._block(arm.body)
        self.flow.merge([*branches, branch])

    def visit_Match(self, node: cst.Match) -> None:
        subject, branches, failed = self._header(node.subject), [], list[Test]()
        for case in node.cases:
            test = self._pattern(subject, case.pattern)
            with self.flow.branch(*failed, Test(test)) as branch:
                for name in _captures(case.pattern):
                    self.flow.bind(name, UNKNOWN)
                if case.guard:
                    self.flow.assume(Test(self._header(case.guard)))
                self._block(case.body)
            branches.append(branch)
            failed = [*failed[-15:], Test(test, False)]
        last = node.cases[-1]
        if not (isinstance(last.pattern, cst.MatchAs) and not last.pattern.pattern) or last.guard:
            branches.append(Branch((*self.flow.where.path, *failed)))
        self.flow.merge(branches)

    def _pattern(self, subject: Term, pattern: cst.MatchPattern) -> Term:
        if isinstance(pattern, cst.MatchValue):
            return Op("Equal", (subject, self.read(pattern.value)))
        if isinstance(pattern, cst.MatchOr):
            return Op("Or", tuple(self._pattern(subject, p.pattern) for p in pattern.patterns))
        return UNKNOWN

    def visit_For(self, node: cst.For) -> None:
        element = Op("each", (self._header(node.iter),))
        with self.flow.loop():
            self.assign(node.target, element)
            self._block(node.body)
        self._loop_else(node.orelse)

    def visit_While(self, node: cst.While) -> None:
        with self.flow.loop(Test(self._header(node.test))):
            self._block(node.body)
        self._loop_else(node.orelse)

    def _loop_else(self, orelse: cst.Else | None) -> None:
        if orelse:
            with self.flow.loop():
                self._block(orelse.body)

    def visit_Try(self, node: cst.Try | cst.TryStar) -> None:
        flow, outside = self.flow, self.flow.where
        self._tries += 1
        number = self._tries
        if node.finalbody:
            flow.where = replace(outside, protected_by=(*outside.protected_by, number))
        with flow.branch(*[Test(Op("try"))] if node.handlers else []) as body:
            self._block(node.body)
            if node.orelse:
                self._block(node.orelse.body)
        branches = [body]
        for handler in node.handlers:
            with flow.branch(Test(Op("except"))) as branch:
                self._block(handler.body)
            branches.append(branch)
        flow.merge(branches)
        if node.finalbody:
            after = replace(outside, path=flow.where.path)
            flow.where = replace(outside, finally_of=number)
            self._block(node.finalbody.body)
            flow.where = after

    def visit_TryStar(self, node: cst.TryStar) -> None:
        self.visit_Try(node)

    def visit_With(self, node: cst.With) -> None:
        flow, outside = self.flow, self.flow.where.contexts
        for item in node.items:
            context = self._header(item.item)
            flow.where = replace(flow.where, contexts=(*flow.where.contexts, context))
            if item.asname:
                self.assign(item.asname.name, Op("entered", (context,)))
        self._block(node.body)
        flow.where = replace(flow.where, contexts=outside)

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        is_generic = node.type_parameters is not None
        at = self.marked.offset(
            node.whitespace_after_type_parameters if is_generic else node.whitespace_after_name
        )
        scope = Scope("def", node.name.value, at=at, is_async=bool(node.asynchronous))
        with self._inside(scope, node.decorators, node.params) as definition:
            self._block(node.body)
            if not self.flow.left:
                self.flow.leave(Const(None))
        self.flow.bind(scope.name, definition)

    def read_Lambda(self, node: cst.Lambda) -> Term:
        with self._inside(Scope("lambda", "<lambda>"), (), node.params) as definition:
            self.flow.leave(self.read(node.body))
            for call in self.flow.scope.calls:
                call.obstacle = "it is inside a lambda"
        return definition

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        scope = Scope("class", node.name.value, bases=[self.read(b.value) for b in node.bases])
        with self._inside(scope, node.decorators, cst.Parameters()) as definition:
            self._block(node.body)
        self.flow.bind(scope.name, definition)

    @contextmanager
    def _inside(
        self, scope: Scope, decorators: Sequence[cst.Decorator], params: cst.Parameters
    ) -> Iterator[Def]:
        outer, index = self.flow, len(self.scopes)
        self.scopes.append(scope)
        scope.parent = outer.where.scope
        scope.decorators = [self._header(each.decorator) for each in decorators]
        positional = [*params.posonly_params, *params.params]
        others = [params.star_arg, *params.kwonly_params, params.star_kwarg]
        scope.params = [param for node in positional for param in self._params(node, index)]
        for position, param in enumerate(scope.params):
            param.position = position
        for node in others:
            scope.params += self._params(node, index) if isinstance(node, cst.Param) else ()
        is_method = outer.scope.kind == "class" or (self._in_class and not scope.parent)
        self.flow = Flow(scope, index, scope.params[0].name if is_method and positional else "")
        for param in scope.params:
            self.flow.bind(param.name, param)
        yield Def(index)
        scope.names |= self.flow.names
        self.flow = outer

    def _params(self, node: cst.Param, scope: int) -> Iterator[Param]:
        items = self.marked.unfold(node.name.value)
        for declared, _, value in (item.partition("=") for item in items):
            name, _, written = declared.rstrip().partition(": ")
            quoted = Const(written) if written else None
            yield Param(name, scope, -1, "", quoted, self.read_folded(value) if value else None)
        if not items:
            annotation = self.read(node.annotation.annotation) if node.annotation else None
            default = self._header(node.default) if node.default else None
            star = node.star if isinstance(node.star, str) else ""
            yield Param(node.name.value, scope, -1, star, annotation, default)


def _captures(node: cst.CSTNode) -> Iterator[str]:
    """The names that a `case` pattern binds."""
    if isinstance(node, cst.MatchAs | cst.MatchStar) and node.name:
        yield node.name.value
    for child in node.children:
        yield from _captures(child)
