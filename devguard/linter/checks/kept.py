"""What DG006 and DG007 share: the values that a function keeps for later calls."""

from collections.abc import Iterator

from devguard.linter.devices.analysis import Analysis
from devguard.linter.findings import Span
from devguard.linter.semantic import names
from devguard.linter.semantic.stores import Put, is_same_holder, puts, without_keys
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import Attr, Call, Const, Items, Name, Op, Param, Term, bare, walk


def root_of(holder: Term) -> Term:
    holder = bare(holder)
    while isinstance(holder, Attr):
        holder = bare(holder.base)
    return holder


def is_on_instance(put: Put, frame: Frame) -> bool:
    is_first = [root_of(put.holder)] == frame.scope.params[
        :1
    ] and frame.definition.owner is not None
    is_class = "__class__" in terms.spelling(put.holder).split(".")
    return (
        is_first
        and not is_class
        and not frame.definition.is_decorated("classmethod", "staticmethod")
    )


def kept_values(frame: Frame) -> Iterator[Put]:
    for put in puts(frame.scope):
        root = root_of(put.holder)
        if isinstance(root, Param):
            is_receiver = frame.definition.owner and root is frame.scope.params[0]
            is_receiver = is_receiver and not frame.definition.is_decorated("staticmethod")
            is_kept = bool(is_receiver) or isinstance(root.default, Items)  # `cache={}`
        elif isinstance(root, Name):
            home = names.home_of(root.name, frame)
            is_kept = home is None or _outlives(frame, home)
        else:
            is_kept = isinstance(root, Call) and terms.last_name(root.func) == "type"
        if is_kept:
            yield put


def _outlives(inner: Frame, outer: Frame) -> bool:
    """A variable of an enclosing function ends with that call, unless this function is returned."""
    return inner.scope.define in walk(*(each.value for each in outer.scope.returns))


def caches(frame: Frame) -> Iterator[Put]:
    """The stores that happen only when something is found missing. Other state is just replaced."""
    kept = list(kept_values(frame))
    # Several buffers may be made under a test of one.
    paths = [put.site.path for put in kept if _is_missing(put)]
    for put in kept:
        is_default = isinstance(put.site, Call) and terms.last_name(put.site.func) == "setdefault"
        if is_default or (put.site.path in paths and not isinstance(put.site, Call)):
            yield put


def _is_missing(put: Put) -> bool:
    for term in walk(*(test.term for test in put.site.path if not test.is_forced)):
        if isinstance(term, Op) and term.name == terms.RAISED and put.keys:
            return any(terms.last_name(each) in ("KeyError", "LookupError") for each in walk(term))
        if isinstance(term, Const) and not put.keys and term.value == terms.last_name(put.holder):
            return True  # `hasattr` or `getattr`
        is_test = isinstance(term, Op) and term.name in ("In", "NotIn")
        holder, keys = without_keys(term.operands[1] if isinstance(term, Op) and is_test else term)
        if is_same_holder(holder, put.holder) and (is_test or keys or not put.keys):
            return True
    return False


def cache_decorator(analysis: Analysis, frame: Frame) -> Span | None:
    for call in frame.scope.decorators:
        head = call.func.func if isinstance(call.func, Call) else call.func
        if frame.closure and "caches" in analysis.evaluator.roles(head, frame.closure):
            return frame.definition.span(call)
    return None
