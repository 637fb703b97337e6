"""Decides whether a condition is one under which a guard may do nothing."""

import operator
from collections.abc import Iterable
from enum import IntEnum

from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Const, Items, Op, Term, bare, last_name, walk
from devguard.analysis.values import Frame, Outside, Plain, Result, Tests, Value


class Excuse(IntEnum):
    NONE = 0
    NO_CONTEXT = 1  # on the CPU, while compiling, or on a backend without device contexts
    ALREADY_RIGHT = 2  # one GPU, or the device is current


_COMPARE = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "LessThan": operator.lt,
    "LessThanEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanEqual": operator.ge,
}
_OPPOSITE = {"NotEqual": "Equal", "IsNot": "Is", "NotIn": "In"}
_OTHER_BACKENDS = frozenset(("cpu", "meta", "mps", "mlx", "xpu", "npu", "hpu", "xla", "mtia"))
_GPU_FACTS = frozenset(("is_cuda", "is_available", "is_tensor", "is_initialized"))


class Excuses:
    """`subjects` are the names that the guard is built from: if one is None, it cannot be."""

    def __init__(self, resolver: Resolver, subjects: frozenset[str] = frozenset()) -> None:
        self._resolver = resolver
        self._subjects = subjects
        self._judged: dict[tuple[Term, bool, Frame], Excuse] = {}

    def of(self, tests: Tests) -> Excuse:
        """The best excuse among conditions that all hold."""
        found = (self.when(test.term, test.truth, frame) for test, frame in tests)
        return max(found, default=Excuse.NONE)

    def when(self, term: Term, truth: bool, frame: Frame) -> Excuse:
        # Conditions often lead back to one another. This memo lasts for one question only.
        key = term, truth, frame
        if key not in self._judged:
            self._judged[key] = Excuse.NONE
            self._judged[key] = self._when(term, truth, frame)
        return self._judged[key]

    def _when(self, term: Term, truth: bool, frame: Frame) -> Excuse:
        if isinstance(op := bare(term), Op):
            return self._operation(op, truth, frame)
        is_index = any(last_name(each) in ("index", "get_device") for each in (term, op))
        if not truth and last_name(term) in self._subjects and not is_index:
            return Excuse.NO_CONTEXT
        options = self._resolver.options(term, frame)
        found = (self._value(value, truth) or self.of(tests) for value, tests in options)
        return min(found, default=Excuse.NONE)

    def _operation(self, op: Op, truth: bool, frame: Frame) -> Excuse:
        name = op.name
        if name == "Not":
            return self.when(op.operands[0], not truth, frame)
        if name in ("And", "Or"):
            found = [self.when(operand, truth, frame) for operand in op.operands]
            return max(found) if truth == (name == "And") else min(found)
        if name in ("except", "try"):
            return _if(truth == (name == "except"))
        if name in _OPPOSITE:
            name, truth = _OPPOSITE[name], not truth
        if name not in ("Is", "In", *_COMPARE):
            return Excuse.NONE
        left, right = op.operands
        return max(
            self._comparison(name, left, right, truth, frame, swapped=False),
            self._comparison(name, right, left, truth, frame, swapped=True),
        )

    def _comparison(
        self, name: str, side: Term, other: Term, truth: bool, frame: Frame, swapped: bool
    ) -> Excuse:
        constants = self._constants(other, frame)
        if not constants:
            is_current = name == "Equal" and truth and self._mentions(side, frame, "current-device")
            return Excuse.ALREADY_RIGHT if is_current else Excuse.NONE
        if constants == [None]:
            return _if(truth and last_name(side) in {*self._subjects, "index"})
        if all(isinstance(each, str) for each in constants):
            return _if(_OTHER_BACKENDS.issuperset(constants) if truth else "cuda" in constants)
        if name not in _COMPARE or not isinstance(limit := constants[0], int):
            return Excuse.NONE

        def never(numbers: Iterable[int]) -> bool:
            pairs = ((limit, n) if swapped else (n, limit) for n in numbers)
            return all(_COMPARE[name](*pair) != truth for pair in pairs)

        if self._mentions(side, frame, "device-count"):
            return Excuse.ALREADY_RIGHT if never(range(2, 64)) else Excuse.NONE
        is_index = last_name(side) in self._subjects or last_name(side) in ("index", "get_device")
        return _if(is_index and never(range(64)))

    def _constants(self, term: Term, frame: Frame) -> list[object]:
        """The literal that the term is, or those that it holds."""
        values = self._resolver.values(term, frame)
        if len(values) != 1 or not isinstance(only := values[0], Plain):
            return []
        parts = only.term.values if isinstance(only.term, Items) else (only.term,)
        return [part.value for part in parts if isinstance(part, Const)]

    def _mentions(self, term: Term, frame: Frame, role: str) -> bool:
        words = self._resolver.packs.words(role)
        if any(last_name(each).lower() in words for each in walk(term)):
            return True
        return any(
            role in self._resolver.packs.roles(value.name)
            or (
                isinstance(value, Result) and not words.isdisjoint(map(last_name, walk(value.call)))
            )
            for value in self._resolver.values(term, frame)
        )

    def _value(self, value: Value, truth: bool) -> Excuse:
        if isinstance(value, Plain) and isinstance(value.term, Const):
            return Excuse.ALREADY_RIGHT if bool(value.term.value) != truth else Excuse.NONE
        if isinstance(value, Plain) and isinstance(value.term, Op):
            return self._operation(value.term, truth, value.frame)
        if not isinstance(value, Outside | Result):
            return Excuse.NONE
        word = value.name.rpartition(".")[2]
        if "compiling" in self._resolver.packs.roles(value.name):
            return _if(truth)
        if word.startswith("is_") and word[3:] in _OTHER_BACKENDS:
            return _if(truth)
        if isinstance(value, Result) and value.call.args:
            if word == "bool":
                return self.when(value.call.args[0], truth, value.frame)
            return _if(not truth and (word in _GPU_FACTS or self._asks_for_gpu(word, value)))
        other_backend = not _OTHER_BACKENDS.isdisjoint(value.name.split("."))
        return _if(not truth and word in _GPU_FACTS and not other_backend)

    def _asks_for_gpu(self, function: str, result: Result) -> bool:
        """`hasattr(backend, "device")`, `isinstance(x, Tensor)`, `name.startswith("cuda")`."""
        asked = list(walk(result.call.args[-1]))
        words = {*map(last_name, asked), *(t.value for t in asked if isinstance(t, Const))}
        if function == "callable":
            return not self._subjects.isdisjoint(words)
        wanted = {"Tensor", "cuda", "device", "device_index", "accelerator", "get_device_module"}
        return function in ("hasattr", "isinstance", "startswith") and not wanted.isdisjoint(words)


def _if(excused: bool) -> Excuse:
    return Excuse.NO_CONTEXT if excused else Excuse.NONE
