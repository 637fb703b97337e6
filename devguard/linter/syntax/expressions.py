"""Visits libcst's expressions, and gives a term for each."""

from collections.abc import Callable, Iterator
from typing import Any

import libcst as cst

from devguard.linter.syntax import terms
from devguard.linter.syntax.builder import Builder
from devguard.linter.syntax.targets import Slot, Target, names_in, unpacked
from devguard.linter.syntax.terms import (
    NONE,
    OPAQUE,
    Attr,
    Call,
    Choice,
    Const,
    If,
    Index,
    Items,
    Jump,
    Local,
    Loop,
    Op,
    Param,
    Term,
    Test,
)

_CONSTANTS = {"None": NONE, "True": Const(True), "False": Const(False)}
_COMPARISON_WORDS = {"In": ("in",), "NotIn": ("not", "in"), "Is": ("is",), "IsNot": ("is", "not")}


class Expressions(Builder):
    def read(self, node: Any) -> Term:
        if not node.lpar:
            return _VISITS[type(node)](self, node)
        for _ in node.lpar:
            self.skip("(")
        term = _VISITS[type(node)](self, node)
        for _ in node.rpar:
            self.skip(")")
        return term

    def visit_Name(self, node: cst.Name) -> Term:
        name = node.value
        self.at = self.text.index(name, self.at) + len(name)
        return _CONSTANTS.get(name) or self.now.read(name)

    def visit_Integer(self, node: cst.Integer) -> Term:
        self.skip(node.value)
        return Const(int(node.value, 0)) if len(node.value) < 20 else Const(1.0)

    def visit_Float(self, node: cst.Float) -> Term:
        self.skip(node.value)
        return Const(float(node.value.rstrip("jJ")))

    visit_Imaginary = visit_Float

    def visit_Ellipsis(self, node: cst.Ellipsis) -> Term:
        self.skip("...")
        return Const(...)

    def visit_SimpleString(self, node: cst.SimpleString) -> Term:
        self.skip(node.value)
        return Const(node.raw_value)

    def visit_ConcatenatedString(self, node: cst.ConcatenatedString) -> Term:
        left, right = self.read(node.left), self.read(node.right)
        if isinstance(left, Const) and isinstance(right, Const):
            return Const(f"{left.value}{right.value}")
        return Op(terms.FORMAT, (left, right))

    def visit_FormattedString(self, node: cst.FormattedString) -> Term:
        self.skip(node.start)
        parts = tuple(self._fields(node.parts))
        self.skip(node.end)
        return Op(terms.FORMAT, parts)

    visit_TemplatedString = visit_FormattedString

    def _fields(self, parts: Any) -> Iterator[Term]:
        for part in parts:
            if hasattr(part, "value"):
                self.skip(part.value)
                yield Const(part.value)
            else:
                self.skip("{")
                yield self.read(part.expression)
                self.skip(part.conversion or "")
                yield from self._fields(part.format_spec or ())
                self.skip("}")

    def visit_Attribute(self, node: cst.Attribute) -> Term:
        base, name = self.read(node.value), node.attr.value
        self.at = self.text.index(name, self.at) + len(name)
        term, now = Attr(base, name), self.now
        if type(base) is not Param and type(base) is not Local:
            return term
        if self.statement and not self._nesting:
            now.scope.sure_reads.append((term, self.statement, now.path))
        return now.held.get(f"{base.name}.{name}", term) if now.scope.stores else term

    def visit_Subscript(self, node: cst.Subscript) -> Term:
        base = self.read(node.value)
        self.skip("[")
        keys = [self._key(each.slice) for each in node.slice]
        self.skip("]")
        is_tuple = len(keys) > 1 or isinstance(node.slice[0].comma, cst.Comma)
        return Index(base, Items("tuple", keys) if is_tuple else keys[0])

    def _key(self, node: Any) -> Term:
        if isinstance(node, cst.Index):
            return Op(terms.STAR, (self.read(node.value),)) if node.star else self.read(node.value)
        bounds = (node.lower, node.upper, node.step)
        return Op(terms.SLICE, tuple(self.read(each) for each in bounds if each))

    def visit_Call(self, node: cst.Call) -> Term:
        start, func = self.at, self.read(node.func)
        self.skip("(")
        args, keywords, spread = list[Term](), dict[str, Term](), list[Term]()
        for arg in node.args:
            if arg.keyword:
                self.skip(arg.keyword.value)
                keywords[arg.keyword.value] = self.read(arg.value)
            elif arg.star == "**":
                spread.append(self.read(arg.value))
            elif arg.star:
                args.append(Op(terms.STAR, (self.read(arg.value),)))
            elif isinstance(arg.value, cst.GeneratorExp) and len(node.args) == 1:
                args.append(self._used_at_once(arg.value))
            else:
                args.append(self.read(arg.value))
        self.skip(")")
        path, is_nested = self.now.path, self._nesting > 0
        return self.add(
            Call(func, args, keywords, spread, start, self.at, path, self.statement, is_nested)
        )

    def visit_UnaryOperation(self, node: cst.UnaryOperation) -> Term:
        name = type(node.operator).__name__
        if name == "Not":
            self.skip("not")
        operand = self.read(node.expression)
        if name == "Minus" and isinstance(operand, Const) and isinstance(operand.value, int):
            return Const(-operand.value)
        return Op(name, (operand,))

    def visit_BinaryOperation(self, node: cst.BinaryOperation) -> Term:
        return Op(type(node.operator).__name__, (self.read(node.left), self.read(node.right)))

    def visit_Comparison(self, node: cst.Comparison) -> Term:
        left, links = self.read(node.left), []
        for each in node.comparisons:
            name = type(each.operator).__name__
            for word in _COMPARISON_WORDS.get(name, ()):
                self.skip(word)
            right = self.read(each.comparator)
            links.append(Op(name, (left, right)))
            left = right
        return links[0] if len(links) == 1 else Op("And", tuple(links))

    def visit_BooleanOperation(self, node: cst.BooleanOperation) -> Term:
        name, left = type(node.operator).__name__, self.read(node.left)
        self.skip(name.lower())
        right, steps = self._under(Test(left, name == "And"), lambda: self.read(node.right))
        if steps:
            self.now.steps.append(If(left, steps, []) if name == "And" else If(left, [], steps))
        return Op(name, (left, right))

    def visit_IfExp(self, node: cst.IfExp) -> Term:
        test = Local("", OPAQUE, self.at)  # it is written after the value that depends on it
        yes, no = Test(test, True), Test(test, False)
        body, then = self._under(yes, lambda: self.read(node.body))
        self.skip("if")
        test.value = self.read(node.test)
        self.now.scope.others.append(test)
        self.skip("else")
        orelse, otherwise = self._under(no, lambda: self.read(node.orelse))
        self.now.steps.append(If(test, then, otherwise))
        return Choice([((yes,), body), ((no,), orelse)])

    def visit_NamedExpr(self, node: cst.NamedExpr) -> Term:
        start, target = self.at, self.target(node.target)
        value = self.read(node.value)
        self.assign(target, value, start)
        return value

    def visit_Await(self, node: cst.Await) -> Term:
        self.skip("await")
        self._suspend()
        return self.dropped(Op(terms.AWAIT, (self.read(node.expression),)))

    def visit_Yield(self, node: cst.Yield) -> Term:
        self.skip("yield")
        if isinstance(node.value, cst.From):
            self.skip("from")
            self._yield(Op(terms.ITEM, (self.read(node.value.item),)))
        else:
            self._yield(self.read(node.value) if node.value else NONE)
        return OPAQUE

    def _elements(self, node: Any, kind: str, brackets: str = "") -> Term:
        self.skip(brackets[:1])
        found = Items(kind, [])
        for each in node.elements:
            if isinstance(each, cst.DictElement):
                found.keys.append(self.read(each.key))
            elif kind == "dict":
                found.keys.append(OPAQUE)
            value = self.read(each.value)
            is_starred = isinstance(each, cst.StarredElement | cst.StarredDictElement)
            found.items.append(Op(terms.STAR, (value,)) if is_starred else value)
        self.skip(brackets[1:])
        return found

    def visit_Tuple(self, node: cst.Tuple) -> Term:
        return self._elements(node, "tuple")

    def visit_List(self, node: cst.List) -> Term:
        return self._elements(node, "list", "[]")

    def visit_Set(self, node: cst.Set) -> Term:
        return self._elements(node, "set", "{}")

    def visit_Dict(self, node: cst.Dict) -> Term:
        return self._elements(node, "dict", "{}")

    def visit_StarredElement(self, node: cst.StarredElement) -> Term:
        return Op(terms.STAR, (self.read(node.value),))

    def _comprehension(self, clause: Any, read: Callable[[], Term], brackets: str = "") -> Term:
        """The element. Its variables are written after it, so their values are filled in later."""
        self.skip(brackets[:1])
        now, clauses = self.now, []
        while clause:
            clauses.append(clause)
            clause = clause.inner_for_in
        own = {name: Local(name, OPAQUE, self.at) for c in clauses for name in names_in(c.target)}
        hidden = {name: now.held[name] for name in own if name in now.held}
        now.held.update(own)
        wanted = Op("And")
        element, steps = self._under(Test(wanted, True), read)
        for each in clauses:
            if each.asynchronous:
                self.skip("async")
                self._suspend()
            self.skip("for")
            target = self.target(each.target)
            self.skip("in")
            now.held.update(hidden if each is clauses[0] else {})
            over = self.read(each.iter)
            now.held.update(own)
            for name, value in unpacked(target, self.dropped(Op(terms.ITEM, (over,)))):
                if isinstance(name, str):
                    own[name].value = value
            for condition in each.ifs:
                self.skip("if")
                test, more = self._under(
                    Test(OPAQUE, True),
                    lambda node=condition.test: self.read(node),  # type: ignore[misc]
                )
                wanted.operands += (self.dropped(test),)
                steps = more + steps
        now.held = {name: term for name, term in now.held.items() if name not in own} | hidden
        now.steps.append(Loop(None, [If(OPAQUE, steps, [Jump("break", NONE, ())])], [], OPAQUE))
        self.skip(brackets[1:])
        return Op(terms.STAR, (Items("list", [Choice([((Test(wanted, True),), element)])]),))

    def visit_ListComp(self, node: cst.ListComp) -> Term:
        return Items("list", [self._comprehension(node.for_in, lambda: self.read(node.elt), "[]")])

    def visit_SetComp(self, node: cst.SetComp) -> Term:
        return Items("set", [self._comprehension(node.for_in, lambda: self.read(node.elt), "{}")])

    def visit_DictComp(self, node: Any) -> Term:
        def entry() -> Term:
            if hasattr(node, "key"):
                self.dropped(self.read(node.key))
            return self.read(node.value)

        return Items("dict", [self._comprehension(node.for_in, entry, "{}")], [OPAQUE])

    visit_StarredDictComp = visit_DictComp

    def _used_at_once(self, node: cst.GeneratorExp) -> Term:
        for _ in node.lpar:
            self.skip("(")
        items = self._comprehension(node.for_in, lambda: self.read(node.elt))
        for _ in node.rpar:
            self.skip(")")
        return Items("list", [items])

    def visit_GeneratorExp(self, node: cst.GeneratorExp) -> Term:
        """As Python does it: a generator function, which is called at once and runs later."""
        start = self.at
        with self.scope("lambda", "<genexpr>", []) as scope:
            items = self._comprehension(node.for_in, lambda: self.read(node.elt))
            self._yield(Op(terms.ITEM, (Items("list", [items]),)))
        return self.add(Call(scope.define, [], {}, [], start, self.at, self.now.path, None))

    def visit_Lambda(self, node: cst.Lambda) -> Term:
        self.skip("lambda")
        with self.scope("lambda", "<lambda>", self.parameters(node.params)) as scope:
            self.leave("return", self.read(node.body))
        return scope.define

    def parameters(self, node: cst.Parameters) -> list[Param]:
        listed: list[tuple[Any, str]] = [(p, "") for p in (*node.posonly_params, *node.params)]
        listed += [(node.star_arg, "*"), *((p, "=") for p in node.kwonly_params)]
        found = []
        for each, kind in (*listed, (node.star_kwarg, "**")):
            if isinstance(each, cst.Param):
                self.skip(each.name.value)
                annotation = self.read(each.annotation.annotation) if each.annotation else None
                default = self.read(each.default) if each.default else None
                found.append(Param(each.name.value, kind, default, annotation))
        return found

    def target(self, node: Any) -> Target:
        if isinstance(node, cst.StarredElement):
            return (self.target(node.value),)
        for _ in node.lpar:
            self.skip("(")
        found: Target
        if isinstance(node, cst.Name):
            self.skip(found := node.value)
        elif isinstance(node, cst.Tuple | cst.List):
            found = [
                self.target(each.value if isinstance(each, cst.Element) else each)
                for each in node.elements
            ]
        elif isinstance(node, cst.Attribute):
            term = Attr(self.read(node.value), node.attr.value)
            self.skip(term.name)
            is_plain = isinstance(node.value, cst.Name) and self.now.scope.kind == "def"
            found = Slot(term, terms.spelling(term) if is_plain else "")
        else:
            found = Slot(_VISITS[type(node)](self, node), "")
        for _ in node.rpar:
            self.skip(")")
        return found


def visits(visitor: type) -> dict[type, Callable[[Any, Any], Any]]:
    """By the class of node."""
    methods = {k.removeprefix("visit_"): v for k, v in vars(visitor).items() if "visit_" in k}
    return {getattr(cst, name): method for name, method in methods.items()}


_VISITS: dict[type, Callable[[Any, Any], Term]] = visits(Expressions)
