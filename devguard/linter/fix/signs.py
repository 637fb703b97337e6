"""Proves that a value is a torch tensor at one statement, from how it is made and used."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.semantic import names
from devguard.linter.semantic.classes import annotation_values
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.values import Class, Frame, Value, Written, name_of
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Name,
    Op,
    Param,
    Path,
    Scope,
    Statement,
    Term,
    bare,
    holds,
    last_name,
)

# Only a tensor has these methods, and they give one.
_MAKERS = frozenset(
    ("contiguous", "new_empty", "new_zeros", "new_ones", "new_full", "permute", "unsqueeze")
)
# On a tensor, these give one on the same device.
VIEWS = _MAKERS | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "transpose", "t", "expand", "narrow"),
    *("to", "float", "half", "bfloat16", "int", "long", "clone", "detach", "view_as", "as_strided"),
    *("T", "mT", "data", "zero_", "fill_"),
}
_OF_TENSORS = _MAKERS | {"is_contiguous", "get_device", "is_floating_point"}
_OF_WRAPPERS = frozenset(("stride", "data_ptr", "numel", "element_size", "dim", "is_cuda"))
_OF_ARRAYS = frozenset(("shape", "size", "ndim", "view", "reshape", "to"))
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "MatrixMultiply", "Minus")
_MAX_DEPTH = 30


class Proof(NamedTuple):
    is_sure: bool  # else only if nothing else is seen to reach one of the sources
    sources: tuple[Written, ...] = ()


def _every(proofs: Iterable[Proof | None]) -> Proof | None:
    found = []
    for each in proofs:
        if each is None:
            return None
        found.append(each)
    sources = dict.fromkeys(source for each in found for source in each.sources)
    return Proof(all(each.is_sure for each in found), tuple(sources)) if found else None


class Signs:
    """`launched` are values that a kernel is given. Beside `other_arrays`, `.shape` is no sign."""

    def __init__(
        self,
        analysis: Analysis,
        frame: Frame,
        statement: Statement | None,
        launched: frozenset[Term] = frozenset(),
        other_arrays: bool = False,
    ) -> None:
        self._analysis, self._frame, self._statement = analysis, frame, statement
        self._launched, self._other_arrays = launched, other_arrays
        self._path = statement.path if statement else ()
        self._known: dict[tuple[Term, bool], Proof | None] = {}

    @cached_property
    def _reads(self) -> dict[Term, dict[str, bool]]:
        """The attributes that are read whenever the statement runs, and whether before it."""
        found: dict[Term, dict[str, bool]] = {}
        for term, where, path in self._frame.scope.sure_reads:
            is_before = self._has_run(where, path)
            if is_before or (where is self._statement and path == self._path):
                reads = found.setdefault(bare(term.base), {})
                reads[term.name] = reads.get(term.name) or is_before
        return found

    @cached_property
    def _line(self) -> dict[int, Statement]:
        """The statement and those round it, by their blocks."""
        found, each = {}, self._statement
        while each:
            found[id(each.block)], each = each, each.parent
        return found

    def _has_run(self, where: Statement, path: Path) -> bool:
        """Whether what that other statement does on this path is sure to have been done."""
        ours = self._line.get(id(where.block))
        return ours is not None and where.start < ours.start and path == where.path

    def has_read(self, term: Term) -> bool:
        return any(self._reads.get(bare(term), {}).values())

    def proof(self, term: Term, is_used: bool = False, depth: int = _MAX_DEPTH) -> Proof | None:
        """With `is_used`, a method of it has been called, so it is not None."""
        key = bare(term), is_used
        if key not in self._known and depth:
            self._known[key] = Proof(True)  # round a loop, it is a tensor if it starts as one
            self._known[key] = self._proof(*key, depth - 1)
        return self._known.get(key)

    def _proof(self, term: Term, is_used: bool, depth: int) -> Proof | None:
        reads = self._reads.get(term, {})
        sources = (Written(term, self._frame),) if isinstance(term, Param) else ()
        if self._is_shown(term, {name for name, is_before in reads.items() if is_before}):
            return Proof(True, sources)
        is_used = is_used or any(reads.values())
        if not is_used and may_be_missing(term, self._frame.scope, self._path):
            return None
        if isinstance(term, Param):
            if self._is_copied(term):
                return Proof(True, sources)
            is_likely = self._is_shown(term, set(reads)) or self._is_likely(term, set(reads))
            return Proof(False, sources) if is_likely else None
        if made := self._made(term, is_used, depth):
            return made
        if self._is_shown(term, set(reads)):
            return Proof(True)
        is_likely = term in self._launched and not _OF_WRAPPERS.isdisjoint(reads)
        return Proof(False, (Written(term, self._frame),)) if is_likely else None

    def _is_shown(self, term: Term, reads: set[str]) -> bool:
        """Whether these reads of it, or a test, leave no doubt that it has a torch `.device`."""
        if reads & _OF_TENSORS or any(
            truth and _types_tested(test, term) == "torch.Tensor"
            for test, truth in holds(self._path)
        ):
            return True
        if self._other_arrays:
            return "device" in reads and bool(reads & _OF_WRAPPERS)
        is_array = reads & (_OF_WRAPPERS | _OF_ARRAYS) or self._is_annotated(term)
        return "device" in reads and bool(is_array or term in self._launched)

    def _is_annotated(self, term: Term) -> bool:
        return is_annotated(self._analysis.evaluator, term, self._frame)

    def _is_likely(self, param: Param, reads: set[str]) -> bool:
        if param.kind in ("*", "**") or is_type_tested(param, self._frame.scope):
            return False
        if evidence.annotation_words(param):
            return self._is_annotated(param)
        return bool(reads & _OF_WRAPPERS or (reads & _OF_ARRAYS and not self._other_arrays))

    def _is_copied(self, param: Param) -> bool:
        """As by an earlier `torch.empty_like(param)`."""
        return any(
            isinstance(call, Call)
            and call.args[:1] == [given]
            and self._analysis.called(call, self._frame, "like-allocators")
            and call.statement
            and self._has_run(call.statement, call.path)
            for call, given in evidence.direct_uses(param, self._frame.scope)
        )

    def _made(self, term: Term, is_used: bool, depth: int) -> Proof | None:
        if isinstance(term, Choice):
            return _every(self._arms(term, is_used, depth))
        if isinstance(term, Name):
            return _every(self._outer(term, depth))
        if isinstance(term, Index) or (isinstance(term, Attr) and term.name in VIEWS):
            return self.proof(term.base, True, depth)
        if isinstance(term, Op) and term.name in _ARITHMETIC:
            return next(filter(None, (self.proof(t, True, depth) for t in term.operands)), None)
        if not isinstance(term, Call):
            return None
        method = term.func
        is_new = bool(self._analysis.called(term, self._frame, "allocators", "like-allocators"))
        if is_new or (isinstance(method, Attr) and method.name in _MAKERS):
            return Proof(True, self._beside(term, depth))
        return self._made(method, True, depth) if isinstance(method, Attr) else None

    def _beside(self, call: Call, depth: int) -> tuple[Written, ...]:
        """The parameter on whose device the call makes its tensor, which may be the host."""
        func = call.func
        like = func.base if isinstance(func, Attr) and func.name in _MAKERS else None
        like = call.args[0] if call.args and last_name(func).endswith("_like") else like
        if device := call.keywords.get("device"):
            like = asked.base if isinstance(asked := bare(device), Attr) else None
        found = like and self.proof(like, True, depth)
        return found.sources if found else ()

    def _arms(self, choice: Choice, is_used: bool, depth: int) -> Iterator[Proof | None]:
        for path, term in choice.arms:
            is_present = is_used or terms.excludes_none(path, term)
            if not (bare(term) is terms.NONE and terms.excludes_none(self._path, choice)):
                yield self.proof(term, is_present or terms.excludes_none(self._path, choice), depth)

    def _outer(self, name: Name, depth: int) -> Iterator[Proof | None]:
        for each in names.lookup(self._analysis.package, name.name, self._frame):
            if not isinstance(each, Written) or each.frame is self._frame:
                yield None
            else:
                signs = Signs(self._analysis, each.frame, None, other_arrays=self._other_arrays)
                yield signs.proof(each.term, False, depth)


def may_be_missing(term: Term, scope: Scope, path: Path) -> bool:
    """Whether the function itself expects None here, and the path has not ruled that out."""
    term = bare(term)
    if terms.excludes_none(path, term):
        return False
    if isinstance(term, Param) and (
        term.default is not None or evidence.annotation_words(term) & {"None", "Optional"}
    ):
        return True
    return any(
        isinstance(user, Op) and user.name in ("Is", "IsNot", "Not", "Or", "And")
        for user, _ in evidence.direct_uses(term, scope)
        if not isinstance(term, Const) and term in map(bare, user.parts())
    )


def is_annotated(evaluator: Evaluator, term: Term, frame: Frame) -> bool:
    """As torch's tensor and nothing else, apart from None."""
    words = evidence.annotation_words(term) if isinstance(term, Param) else set()
    words -= {"torch", "nn", "None", "Optional", "Union"}
    is_named = all(word.endswith("Tensor") or word == "Parameter" for word in words)
    return bool(words) and is_named and not is_anothers(evaluator, term, frame)


def is_anothers(evaluator: Evaluator, term: Term, frame: Frame) -> bool:
    """Whether it is annotated only as a `Tensor` that is not torch's, such as CuTe's."""
    origins = set[str]()
    for each in annotation_values(evaluator, term, frame) if isinstance(term, Param) else ():
        if isinstance(each, Class) and each.definition.scope.name.endswith("Tensor"):
            bases = {_origin(base) for base in evaluator.classes.lineage(each)}
            origins.add("torch" if "torch" in bases else "the project")
        elif name_of(each).endswith("Tensor") and "." in name_of(each):
            origins.add(_origin(each))
    return bool(origins) and "torch" not in origins


def _origin(value: Value) -> str:
    return name_of(value).partition(".")[0]


def _types_tested(test: Term, term: Term) -> str:
    """What the test asks whether the term is, as it is spelled. Empty for any other test."""
    is_test = isinstance(test, Call) and last_name(test.func) in ("isinstance", "is_tensor")
    given = test.args if is_test and isinstance(test, Call) else []
    if not given or bare(given[0]) is not term:
        return ""
    return terms.spelling(given[1]) if given[1:] else "torch.Tensor"


def is_type_tested(term: Term, scope: Scope) -> bool:
    return any(_types_tested(user, term) for user, _ in evidence.direct_uses(term, scope))
