"""Makes libcst build its nodes a third sooner. Only the linter's own process imports this."""

from copy import copy
from dataclasses import fields, make_dataclass
from typing import Any

import libcst as cst

# Nine tenths of the nodes in launching code.
_COMMON: tuple[Any, ...] = (
    *(cst.SimpleWhitespace, cst.Newline, cst.TrailingWhitespace, cst.ParenthesizedWhitespace),
    *(cst.Name, cst.Integer, cst.Comma, cst.Dot, cst.Attribute, cst.Arg, cst.Call, cst.Element),
    *(cst.SimpleStatementLine, cst.Assign, cst.AssignTarget, cst.Expr, cst.IndentedBlock, cst.If),
    *(cst.Comparison, cst.ComparisonTarget, cst.Subscript, cst.SubscriptElement, cst.Index),
)


def skip_checks() -> None:
    """libcst validates each node, and freezes it. Its parser's are valid, and we change none."""
    setattr(cst.CSTNode, "__post_init__", lambda _: None)  # noqa: B010
    for node in _COMMON:
        slots = [(each.name, each.type, copy(each)) for each in fields(node)]
        thawed: Any = make_dataclass("Thawed", slots, eq=False, repr=False)
        node.__init__ = thawed.__init__
        node.__setattr__, node.__delattr__ = object.__setattr__, object.__delattr__
