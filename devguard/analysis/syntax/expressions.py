"""The half of the libcst visitor that turns expressions into terms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import libcst as cst

from devguard.analysis.syntax.facts import (
    UNKNOWN,
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Items,
    Local,
    Op,
    Scope,
    Term,
    Test,
    last_name,
)
from devguard.analysis.syntax.flow import MAX_DEPTH, Flow
from devguard.analysis.syntax.marks import Marked

_ACROSS_AWAIT = "a guard must not be held across `await`"
_CONSTANTS: dict[str, bool | None] = {"None": None, "True": True, "False": False}
# A descriptor or a numpy array has a shape and a dtype too, so those prove nothing.
_TENSOR_ATTRIBUTES = frozenset(
    "contiguous data_ptr device dim element_size get_device is_contiguous is_cuda new_empty "  # noqa: SIM905
    "new_full new_ones new_zeros numel permute requires_grad stride unsqueeze".split()
)


class ExpressionVisitor(cst.CSTVisitor):
    """Has a `read_X` method for each kind of expression that says something about values."""

    def __init__(self, marked: Marked) -> None:
        self.marked = marked
        self.scopes = [Scope("top")]
        self.flow = Flow(self.scopes[0], 0)
        self._readers: dict[type, Callable[[Any], Term]] = {}
        self._nesting = 0

    def read(self, node: cst.CSTNode) -> Term:
        kind = type(node)
        if kind not in self._readers:
            self._readers[kind] = getattr(self, f"read_{kind.__name__}", lambda _: UNKNOWN)
        self._nesting += 1
        term = self._readers[kind](node)
        self._nesting -= 1
        return term if self._nesting < MAX_DEPTH else UNKNOWN

    def assign(self, target: cst.BaseExpression, value: Term, at: int = 0) -> None:
        if isinstance(target, cst.Name):
            self.flow.assign(target.value, value, at)
        elif isinstance(target, cst.Tuple | cst.List):
            parts = value.values if isinstance(value, Items) else ()
            for position, element in enumerate(target.elements):
                matched = len(parts) == len(target.elements)
                part = parts[position] if matched else Index(value, Const(position))
                self.assign(element.value, part, at)
        elif isinstance(target, cst.Attribute):
            self.flow.store(Attr(self.read(target.value), target.attr.value), value, at)
        else:
            self.flow.store(self.read(target), value, at)

    @contextmanager
    def _only_if(self, test: Test, obstacle: str) -> Iterator[None]:
        """Reads code that its statement may not run."""
        flow = self.flow
        where, first = flow.where, len(flow.scope.calls)
        flow.assume(test)
        yield
        flow.where = where
        for call in flow.scope.calls[first:]:
            call.obstacle = obstacle

    def read_folded(self, text: str) -> Term:
        """A number or dotted name that `marks.py` folded. Any `(0)` or `[0]` picks a size."""
        dotted = text.strip().partition("(")[0].partition("[")[0]
        if dotted.isdigit():
            return Const(int(dotted[:20]))
        root, *attributes = dotted.split(".")
        term = self._name(root)
        for name in attributes:
            term = self._attribute(term, name)
        return term

    def read_Name(self, node: cst.Name) -> Term:
        return self._name(node.value)

    def _name(self, name: str) -> Term:
        return (
            Const(_CONSTANTS[name]) if name in _CONSTANTS else self.flow.lookup(name, self._nesting)
        )

    def read_Integer(self, node: cst.Integer) -> Term:
        return Const(int(node.value, 0) if len(node.value) < 20 else 1 << 64)

    def read_Float(self, node: cst.Float) -> Term:
        return Const(float(node.value))

    def read_SimpleString(self, node: cst.SimpleString) -> Term:
        return Const(node.raw_value[:200])

    def read_ConcatenatedString(self, node: cst.ConcatenatedString) -> Term:
        return Op("text")

    def read_FormattedString(self, node: cst.FormattedString) -> Term:
        parts = [
            self.read(part.expression)
            if isinstance(part, cst.FormattedStringExpression)
            else Const(getattr(part, "value", "")[:200])
            for part in node.parts
        ]
        return Op("text", tuple(parts))

    def read_Attribute(self, node: cst.Attribute) -> Term:
        return self._attribute(self.read(node.value), node.attr.value)

    def _attribute(self, base: Term, name: str) -> Term:
        if not isinstance(base, Local):
            return Attr(base, name)
        if name in _TENSOR_ATTRIBUTES:
            self.flow.note_tensor(base)
        return self.flow.names.get(f"{base.name}.{name}") or Attr(base, name)

    def read_Subscript(self, node: cst.Subscript) -> Term:
        base = self.read(node.value)
        keys = tuple([self.read(element.slice) for element in node.slice])
        is_tuple = len(keys) > 1 or isinstance(node.slice[0].comma, cst.Comma)
        return Index(base, Items("tuple", keys) if is_tuple else keys[0])

    def read_Index(self, node: cst.Index) -> Term:
        return self.read(node.value)

    def read_Slice(self, node: cst.Slice) -> Term:
        return Op("Slice", tuple([self.read(n) for n in (node.lower, node.upper, node.step) if n]))

    def read_Call(self, node: cst.Call) -> Term:
        func, args, keywords = self.read(node.func), [], {}
        for arg in node.args:
            named = arg.keyword or arg.value
            if isinstance(named, cst.Name) and (items := self.marked.unfold(named.value)):
                for keyword, _, text in (item.rpartition("=") for item in items):
                    if keyword:
                        keywords[keyword.rstrip()] = self.read_folded(text)
                    else:
                        args.append(self.read_folded(text))
                continue
            value = self.read(arg.value)
            if arg.keyword:
                keywords[arg.keyword.value] = value
            else:
                args.append(Op("star", (value,)) if arg.star else value)
        if args and isinstance(args[0], Local) and last_name(func).endswith("_like"):
            self.flow.note_tensor(args[0])
        at = self.marked.offset(node.whitespace_after_func)
        call = Call(func, tuple(args), keywords, at, self.flow.where)
        self.flow.scope.calls.append(call)
        return call

    def _elements(self, kind: str, elements: Sequence[cst.BaseElement]) -> Term:
        return Items(kind, tuple([self.read(element) for element in elements]))

    def read_Element(self, node: cst.Element) -> Term:
        return self.read(node.value)

    def read_StarredElement(self, node: cst.StarredElement) -> Term:
        return Op("star", (self.read(node.value),))

    def read_Tuple(self, node: cst.Tuple) -> Term:
        return self._elements("tuple", node.elements)

    def read_List(self, node: cst.List) -> Term:
        return self._elements("list", node.elements)

    def read_Set(self, node: cst.Set) -> Term:
        return self._elements("set", node.elements)

    def read_Dict(self, node: cst.Dict) -> Term:
        keys, values = [], []
        for element in node.elements:
            is_pair = isinstance(element, cst.DictElement)
            keys.append(self.read(element.key) if isinstance(element, cst.DictElement) else UNKNOWN)
            value = self.read(element.value)
            values.append(value if is_pair else Op("star", (value,)))
        return Items("dict", tuple(values), tuple(keys))

    def read_ListComp(self, node: cst.BaseSimpleComp | cst.DictComp) -> Term:
        loop: cst.CompFor | None = node.for_in
        with self._only_if(Test(Op("loop")), "it is inside a comprehension"), self.flow.branch():
            while loop:
                if loop.asynchronous:
                    self.flow.obstacle = _ACROSS_AWAIT
                self.assign(loop.target, Op("each", (self.read(loop.iter),)))
                for condition in loop.ifs:
                    self.flow.assume(Test(self.read(condition.test)))
                loop = loop.inner_for_in
            if isinstance(node, cst.DictComp):
                return Items("built", (self.read(node.value),), (self.read(node.key),))
            return Items("built", (self.read(node.elt),))

    read_SetComp = read_GeneratorExp = read_DictComp = read_ListComp

    def read_IfExp(self, node: cst.IfExp) -> Term:
        test, arms = self.read(node.test), []
        for truth, arm in ((True, node.body), (False, node.orelse)):
            taken = Test(test, truth)
            with self._only_if(taken, "it is inside a conditional expression"):
                arms.append(((taken,), self.read(arm)))
        return Choice(tuple(arms))

    def read_BooleanOperation(self, node: cst.BooleanOperation) -> Term:
        name, left = type(node.operator).__name__, self.read(node.left)
        with self._only_if(Test(left, name == "And"), f"it comes after `{name.lower()}`"):
            return Op(name, (left, self.read(node.right)))

    def read_BinaryOperation(self, node: cst.BinaryOperation) -> Term:
        return Op(type(node.operator).__name__, (self.read(node.left), self.read(node.right)))

    def read_UnaryOperation(self, node: cst.UnaryOperation) -> Term:
        name, operand = type(node.operator).__name__, self.read(node.expression)
        if name == "Minus" and isinstance(operand, Const) and isinstance(operand.value, int):
            return Const(-operand.value)
        return Op(name, (operand,))

    def read_Comparison(self, node: cst.Comparison) -> Term:
        left, links = self.read(node.left), []
        for link in node.comparisons:
            right = self.read(link.comparator)
            links.append(Op(type(link.operator).__name__, (left, right)))
            left = right
        return links[0] if len(links) == 1 else Op("And", tuple(links))

    def read_NamedExpr(self, node: cst.NamedExpr) -> Term:
        value = self.read(node.value)
        self.assign(node.target, value)
        self.flow.obstacle = "its statement binds a name with `:=`"
        return value

    def read_Await(self, node: cst.Await) -> Term:
        self.flow.obstacle = _ACROSS_AWAIT
        return self.read(node.expression)

    def read_Yield(self, node: cst.Yield) -> Term:
        inner = node.value.item if isinstance(node.value, cst.From) else node.value
        value = self.read(inner) if inner else Const(None)
        calls = self.flow.scope.calls
        self.flow.scope.yields.append((self.flow.where, calls[-1].at + 1 if calls else 0, value))
        self.flow.obstacle = "a guard must not be held across `yield`"
        return UNKNOWN
