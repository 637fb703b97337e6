"""Finds the variables that hold one of a launch's tensors, and proves that they are tensors."""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import takewhile
from typing import NamedTuple

from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.devices.model import HOST, is_given
from devguard.linter.devices.placement import devices_of
from devguard.linter.devices.ways import closure
from devguard.linter.fix.signs import (
    VIEWS,
    Proof,
    Signs,
    is_anothers,
    is_type_tested,
    may_be_missing,
)
from devguard.linter.semantic import names
from devguard.linter.semantic.classes import annotation_values
from devguard.linter.semantic.values import Written, name_of
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Define,
    Index,
    Items,
    Local,
    Name,
    Op,
    Param,
    Scope,
    Statement,
    Term,
    bare,
    last_name,
)

_HOLDERS = {
    *("dict", "tuple", "list", "TensorDescriptor", "from_tensor", "reinterpret", "make_ptr"),
    *("from_dlpack", "fromDlpack", "to_dlpack", "asarray", "as_cuda_array"),
}
_COMBINING = (terms.ITEM, "Add", "Subtract", "Multiply", "Divide", "MatrixMultiply", "Or")
_MOVING = ("to", "cuda", "cpu", "len", "int", "float", "bool", "min", "max", "cdiv", "range")
_ON_HANDLES = ("data_ptr", "mark_layout_dynamic", "mark_compact_shape_dynamic")


class Tensor(NamedTuple):
    """A variable whose device a `with` could select."""

    name: str
    bound_at: int  # tells apart the values that one name holds
    proof: Proof
    is_read: bool  # the code would have raised by now if it were None
    is_cupys: bool = False  # then its `.device` is the guard


class Tensors:
    def __init__(self, analysis: Analysis, launch: Launch) -> None:
        self._analysis, self._launch, self._frame = analysis, launch, launch.frame
        self._signs = cache(self._signs_at)

    def at(self, statement: Statement) -> Iterator[Tensor]:
        """Those whose device can be read just before the statement."""
        return filter(None, (self._proved(term, statement) for term in self._variables))

    def given(self, param: Param) -> Tensor:
        """What is known of an argument by the time of the launch."""
        signs = self._signs(self._launch.call.statement)
        proof = signs.proof(param) or Proof(False, (Written(param, self._frame),))
        return Tensor(param.name, -1, proof, signs.has_read(param))

    def comes_from(self, param: Param) -> bool:
        """Whether `@guarded` can find the launch's device in the argument, or in an item of it."""
        call, scope = self._launch.call, self._frame.scope
        if param not in self._sources or _is_on_host(param, call.path):
            return False
        if evidence.is_closed(param, scope):
            return False
        if self._signs(call.statement).proof(param):
            return True
        evaluator = self._analysis.evaluator
        if is_anothers(evaluator, param, self._frame):  # only its `.device` would serve
            types = evaluator.classes.types_of(param, self._frame)
            return any(evaluator.classes.attribute(each, "device") for each in types)
        is_given = param in self._beside or evidence.is_tensor(param, scope)
        return is_given and not self._may_be_another_array

    def may_have_moved(self) -> bool:
        """Whether an argument that `@guarded` finds first may be copied here from another GPU."""
        scope = self._frame.scope
        earlier = [*takewhile(lambda each: each not in self._beside, scope.params)]
        return any(bare(each) in earlier for call in scope.calls for each in _copied(call, scope))

    def change_in_a_loop(self) -> bool:
        """Whether its tensors are the items of a loop, and none is the same in every round."""
        loop = self._launch.call.statement
        while loop and loop.kind != "For":
            loop = loop.parent
        is_item = any(isinstance(each, Op) and each.name == terms.ITEM for each in self._beside)
        return bool(is_item and loop and not any(self.at(loop)))

    @cached_property
    def _sources(self) -> list[Term]:
        return closure(self._launch.call.arguments, _placed_by)

    @cached_property
    def _beside(self) -> list[Term]:
        return closure(self._launch.call.arguments, _same_device)

    @cached_property
    def _variables(self) -> list[Local | Param | Name]:
        """Inputs come before what is made from them, and those that are tested come last."""
        call, _, launcher = self._launch
        related = self._beside if launcher.is_on_grid else closure(call.arguments, _viewed)
        found = [each for each in related if isinstance(each, Local | Param | Name)]
        return sorted((each for each in found if each.name.isidentifier()), key=self._rank)

    def _rank(self, term: Term) -> tuple[bool, bool, int]:
        source, params = bare(term), self._frame.scope.params
        position = params.index(source) if source in params else _bound_at(term)
        return self._is_tested(term), not isinstance(source, Param), position

    def _is_tested(self, term: Term) -> bool:
        source, scope = bare(term), self._frame.scope
        arms = map(bare, source.parts()) if isinstance(source, Choice) else [source]
        return may_be_missing(term, scope, ()) or any(is_type_tested(t, scope) for t in arms)

    @cached_property
    def _may_be_another_array(self) -> bool:
        """CuPy's and Numba's arrays have a `.shape` too, and torch's guard would fail on them."""
        frameworks, module = self._analysis.frameworks, self._frame.definition.module
        return any(module.mentions(each) for each in frameworks.words("array-packages"))

    def _signs_at(self, statement: Statement | None) -> Signs:
        arguments = frozenset(map(bare, self._launch.call.arguments))
        return Signs(self._analysis, self._frame, statement, arguments, self._may_be_another_array)

    def _proved(self, term: Local | Param | Name, statement: Statement) -> Tensor | None:
        if not self._is_held(term, statement) or _is_on_host(term, self._launch.call.path):
            return None
        signs = self._signs(statement)
        is_cupys = self._may_be_another_array and self._is_cupys(term)
        proof = Proof(False, (Written(term, self._frame),)) if is_cupys else signs.proof(term)
        if not proof or not self._is_callers(term):
            return None
        return Tensor(term.name, _bound_at(term), proof, signs.has_read(term), is_cupys)

    def _is_cupys(self, term: Term) -> bool:
        if type(term) is not Param or term.kind.startswith("*") or self._is_tested(term):
            return False
        types = annotation_values(self._analysis.evaluator, term, self._frame)
        return [*map(name_of, types)] == ["cupy.ndarray"]

    def _is_callers(self, term: Term) -> bool:
        """Not if it is made on the current device, or on a `device` that is "cuda" by default."""
        spots = self._analysis.nearby.tensor(term, self._frame)
        made = [each.made.term for each in spots if each.made and isinstance(each.made.term, Call)]
        asked = [bare(each.keywords.get("device", terms.NONE)) for each in made]
        defaults = [each.default for each in asked if isinstance(each, Param)]
        if any(isinstance(each, Const) and each.value for each in defaults):
            return False
        devices = devices_of(spots)
        if HOST in devices:  # then it will do only if the others are on the host with it
            others = {devices_of(each) for each in self._analysis.arguments(self._launch) if each}
            devices = devices - {HOST} if others == {devices} else devices
        return bool(devices) and all(map(is_given, devices))

    def _is_held(self, term: Local | Param | Name, statement: Statement) -> bool:
        """Whether its name has that value from the start of the statement up to the launch."""
        frame, call = self._frame, self._launch.call
        if isinstance(term, Name):
            return names.home_of(term.name, frame) is not frame and not any(
                isinstance(each, Local) for each in frame.scope.bindings.get(term.name, ())
            )
        since, until = _bound_at(term), max(call.start, statement.start)
        if since > statement.start or term.name in frame.scope.declared:
            return False
        if statement is call.statement and term in call.arguments:
            since = statement.start  # the launch itself reads this value by this name
        each = call.statement
        while each := each and each.parent:  # a later round of a loop sees what this one binds
            if each.kind in ("For", "While") and each.start >= since:
                until = max(until, each.end)
        others = frame.scope.bindings.get(term.name, ())
        is_shared = any(term.name in child.declared for child in frame.scope.children)
        return not is_shared and not any(since < _bound_at(each) <= until for each in others)


def _bound_at(term: Term) -> int:
    return term.at if isinstance(term, Local) else -1


def _is_on_host(term: Term, path: terms.Path) -> bool:
    """Whether a test on the path has shown that it is no GPU tensor."""
    for test, truth in terms.holds(path):
        asked = test.func if isinstance(test, Call) else test
        if isinstance(asked, Attr) and bare(asked.base) is bare(term):
            if asked.name in (("is_cpu", "is_pinned") if truth else ("is_cuda",)):
                return True
        elif isinstance(test, Op) and test.name == ("Equal" if truth else "NotEqual"):
            parts = list(terms.walk(test))
            is_cpu = any(isinstance(each, Const) and each.value == "cpu" for each in parts)
            if is_cpu and any(isinstance(t, Attr) and bare(t.base) is bare(term) for t in parts):
                return True
    return False


def _copied(call: Call, scope: Scope) -> list[Term]:
    """What the call may take to another device, in ways that the model reads as casts."""
    word = last_name(call.func)
    if word == "copy_" or (word in ("as_tensor", "tensor") and "device" in call.keywords):
        return call.args[:1]
    target = bare(call.args[0]) if call.args and word == "to" else None
    is_move = word == "type_as" or (isinstance(target, Param) and _may_be_a_device(target, scope))
    return [call.func.base] if is_move and isinstance(call.func, Attr) else []


def _may_be_a_device(param: Param, scope: Scope) -> bool:
    """One that is seen to be a device is known to the model."""
    uses = evidence.direct_uses(param, scope)
    is_dtype = "dtype" in evidence.annotation_words(param) or isinstance(param.default, Attr)
    is_dtype |= any(isinstance(u, Call) and u.keywords.get("dtype") is term for u, term in uses)
    return not (is_dtype or evidence.is_device(param, scope))


def _same_device(term: Term) -> Iterator[Term]:
    """The parts that are on the term's device, if they are tensors."""
    if isinstance(term, Local | Items) or terms.is_starred(term):
        yield from term.parts()
    elif isinstance(term, Choice) and len(term.arms) == 1:
        yield term.arms[0][1]
    elif isinstance(term, Index) or (isinstance(term, Attr) and term.name in VIEWS):
        yield term.base
    elif isinstance(term, Call):
        word, func = last_name(term.func), term.func
        device = term.keywords.get("device") or next(iter(term.args if word == "to" else ()), None)
        device = device and bare(device)
        if isinstance(device, Attr) and device.name == "device":
            yield device.base
        elif device and not (isinstance(device, Attr) and "device" not in term.keywords):
            return  # `.to(torch.int32)` and `.to(x.dtype)` move nothing
        elif word in _HOLDERS:
            yield from term.arguments
        elif word.endswith("_like"):
            yield from term.args[:1]
        elif isinstance(func, Attr) and (word in VIEWS or word in _ON_HANDLES):
            yield func.base


def _placed_by(term: Term) -> Iterator[Term]:
    """Also what it may be chosen, taken or computed from."""
    yield from _same_device(term)
    if isinstance(term, Choice) or (isinstance(term, Op) and term.name in _COMBINING):
        yield from term.parts()
    elif isinstance(term, Define):  # a generator of views, or a function that gives the arguments
        yield from filter(None, map(term.scope.captured.get, term.scope.named))
    elif isinstance(term, Call) and "device" not in term.keywords:
        yield from [term.func] * isinstance(bare(term.func), Define)
        if isinstance(term.func, Attr) and term.func.name == "to":
            yield term.func.base  # the model knows whether that moves it
        is_beside = last_name(term.func) not in (*evidence.SIZES, *_MOVING)
        yield from (
            each for each in term.arguments if is_beside and not isinstance(bare(each), Attr)
        )


def _viewed(term: Term) -> Iterator[Term]:
    """Helpers make the views that other frameworks take. A branch's variables may be unbound."""
    return _same_device(term) if isinstance(term, Choice) else _placed_by(term)
