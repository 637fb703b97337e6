"""How much each outcome of a condition matters, where a wrong device can do harm.

That is in eager code, with several GPUs, and with the tensors on one that is not current. A guard
may be skipped anywhere else.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import IntEnum

from devguard.linter.devices import evidence
from devguard.linter.devices.backends import CUDA, backends_of
from devguard.linter.semantic.evaluator import Arms, Budget, Evaluator, Reach, bare_param
from devguard.linter.semantic.memo import Memo
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import (
    Derived,
    External,
    Frame,
    Value,
    Written,
    constant,
    maker_of,
    name_of,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Index,
    Items,
    Name,
    Op,
    Param,
    Path,
    Term,
    bare,
)


class Level(IntEnum):
    NEVER = 0
    HARMLESS = 1  # one GPU, the CPU, compiled code, or the device is already current
    ASIDE = 2  # another backend, or a defensive test: it matters only where nothing else is left
    LIVE = 3


Odds = tuple[Level, Level]  # of being false, and of being true
NEVER, HARMLESS, ASIDE, LIVE = Level
EITHER: Odds = (LIVE, LIVE)
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "Equal": operator.eq,
    "LessThan": operator.lt,
    "LessThanEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanEqual": operator.ge,
}
_NEGATED = {"NotEqual": "Equal", "IsNot": "Is", "NotIn": "In"}
_LEAST = {"count": 2, "found": 1, "index": 0}  # by kind, where a wrong device can do harm
_HOSTS = ("cpu", "meta")
_OF_DEVICES = ("device", "is_cuda", "index", "type", "get_device", "set_device", "current_device")


def _expect(truth: bool, other: Level) -> Odds:
    return (other, LIVE) if truth else (LIVE, other)


def _any_of(odds: Iterable[Odds]) -> Odds:
    found = list(odds)
    return (max(f for f, _ in found), max(t for _, t in found)) if found else EITHER


def identity(term: Term, frame: Frame, depth: int = 4) -> Hashable:
    """Equal for two conditions that test the same thing."""
    term = bare(term)
    if isinstance(term, Const):
        return (term.value,)
    if isinstance(term, Name):
        return term.name, frame.definition
    if isinstance(term, Attr | Op) and depth and term.parts():
        return term.name, *(identity(each, frame, depth - 1) for each in term.parts())
    return term, frame


class Conditions:
    """`assumed` holds outcomes that are known, by `identity`. It then reads no other function."""

    def __init__(
        self,
        package: Package,
        budget: Budget,
        backend: str,
        assumed: Mapping[Hashable, bool] | None,
    ) -> None:
        self.evaluator = Evaluator(
            package, budget, self.choose, Reach.FIELDS if assumed is None else Reach.LOCAL
        )
        self._frameworks, self._backend, self._assumed = package.frameworks, backend, assumed
        self.odds = Memo[Odds](self._odds, EITHER, EITHER)

    def level(self, path: Path, frame: Frame) -> Level:
        tests = (test for test in path if not test.is_forced)
        return min((self.odds(test.term, frame)[test.truth] for test in tests), default=LIVE)

    def is_harmless(self, path: Path, frame: Frame) -> bool:
        """Not in `elif x.is_xpu:`, although `x.is_cuda` is false there."""
        levels = (self.odds(t.term, frame)[t.truth] for t in reversed(path) if not t.is_forced)
        return next((level for level in levels if level in (HARMLESS, ASIDE)), LIVE) is HARMLESS

    def choose(self, arms: Arms, frame: Frame) -> Arms:
        (first_path, first), (_, last) = arms[0], arms[-1]
        is_or = len(arms) == 2 and [test.term for test in first_path] == [first]
        if is_or and isinstance(last, Const) and self.kinds(first, frame) == {"index"}:
            return arms[:1]  # `index or 0`
        levels = [NEVER if t is terms.UNBOUND else self.level(path, frame) for path, t in arms]
        return [arm for arm, level in zip(arms, levels, strict=True) if level == max(levels)]

    def choose_places(self, arms: Arms, frame: Frame) -> Arms:
        """A fallback for a guard is an aside. A tensor of a handler or another backend is not."""
        more = [arm for arm in arms if any(_is_handler(test.term) for test in arm[0])]
        chosen = self.choose(arms, frame)
        if len(chosen) < len(arms) and backends_of(frame, self._frameworks.backends) != {CUDA}:
            more += [arm for arm in arms if self.level(arm[0], frame) is ASIDE]
        return list(dict.fromkeys([*chosen, *more]))

    def _odds(self, term: Term, frame: Frame) -> Odds:
        term = bare(term)
        if self._assumed and (known := self._assumed.get(identity(term, frame))) is not None:
            return _expect(known, NEVER)
        if isinstance(term, Op) and (found := self._of_operation(term, frame)):
            return found
        if isinstance(term, Call) and self._asks_for_torch(term, frame):
            return ASIDE, LIVE
        return _any_of(self._truth(each, term) for each in self.evaluator.values(term, frame))

    def _asks_for_torch(self, call: Call, frame: Frame) -> bool:
        """`find_spec("torch")`, or a helper that does so. Where there is a tensor, it is true."""
        runs = () if call.arguments else self.evaluator.frames(call, frame)
        asked = [each.args[:1] for each in (call, *(c for run in runs for c in run.scope.calls))]
        return any(isinstance(t, Const) and t.value == "torch" for each in asked for t in each)

    def _of_operation(self, op: Op, frame: Frame) -> Odds | None:
        if op.name in ("Not", "And", "Or", terms.FOUND):
            parts = [self.odds(each, frame) for each in op.operands]
            false, true = [f for f, _ in parts], [t for _, t in parts]
            if op.name == "Not":
                return true[0], false[0]
            if op.name == "And":
                return max(false, default=NEVER), min(true, default=LIVE)
            if op.name == "Or":
                return min(false, default=LIVE), max(true, default=NEVER)
            return (HARMLESS, LIVE) if any(each < LIVE for each in false) else EITHER
        if op.name == terms.RAISED:
            return LIVE, ASIDE
        name = _NEGATED.get(op.name, op.name)
        if name not in ("Is", "In", *_COMPARISONS):
            return None
        false_level, true_level = self._compared(name, op.operands[0], op.operands[1], frame)
        return (true_level, false_level) if op.name in _NEGATED else (false_level, true_level)

    def _compared(self, name: str, left: Term, right: Term, frame: Frame) -> Odds:
        if bare(right) is terms.NONE:
            values, present = self.evaluator.values(left, frame), self._present(left, frame)
            return _any_of(
                (LIVE, NEVER) if v in present else self._is_none(v, frame) for v in values
            )
        known = [self._constants(each, frame, name == "In") for each in (left, right)]
        is_decided = known[1] if name == "In" else name in ("Equal", "Is") and len(known[1]) == 1
        if is_decided and len(known[0]) == 1:
            return _expect(known[0][0] in known[1], NEVER)
        if found := self._of_backends(known[1]) or self._of_backends(known[0]):
            return found
        kinds = [self.kinds(each, frame) for each in (left, right)]
        if name == "Equal" and not any(known) and "current" in kinds[0] | kinds[1]:
            return LIVE, HARMLESS
        if name == "Equal" and all(each & {"device", "index"} for each in kinds):
            return LIVE, ASIDE
        for side in (0, 1) if name in _COMPARISONS else ():
            limit = known[1 - side][0] if len(known[1 - side]) == 1 else None
            least = next((n for kind, n in _LEAST.items() if kind in kinds[side]), None)
            if isinstance(limit, int) and least is not None:
                pairs = [(limit, n) if side else (n, limit) for n in range(least, 9)]
                if len(outcomes := {_COMPARISONS[name](*pair) for pair in pairs}) == 1:
                    return _expect(outcomes.pop(), HARMLESS)
        return EITHER

    def _constants(self, term: Term, frame: Frame, may_hold: bool) -> list[object]:
        """Empty unless it is sure to be one of them, or to hold just them."""
        found: list[object] = []
        for value in self.evaluator.values(term, frame):
            parts: list[Value] = [value]
            if may_hold and isinstance(value, Written) and isinstance(value.term, Items):
                held = value.term.keys or value.term.items
                parts = [v for each in held for v in self.evaluator.values(each, value.frame)]
            if not all(known := list(map(constant, parts))):
                return []
            found += [each.value for each in known if each]
        return found

    def _of_backends(self, names: list[object]) -> Odds | None:
        """For a test that some kind of device is one of these."""
        if self._backend in names:
            return HARMLESS, LIVE
        if any(name in self._frameworks.backends for name in names):
            return LIVE, ASIDE
        return (LIVE, HARMLESS) if any(name in _HOSTS for name in names) else None

    def kinds(self, term: Term, frame: Frame) -> set[str]:
        return {self._kind(each) for each in self.evaluator.values(term, frame)}

    def _kind(self, value: Value, depth: int = 3) -> str:
        """One of "count", "current", "index", "device" and "found" (tensors), or nothing."""
        if not isinstance(value, Derived):
            return ""
        roles, term = self._frameworks.roles(value.name), value.term
        if not isinstance(term, Attr) and roles & {"device-count", "current-device"}:
            return "count" if "device-count" in roles else "current"
        word = value.name.rpartition(".")[2]
        if value.name == "builtins.len" and isinstance(term, Call) and term.args:
            return "found" if self.odds(term.args[0], value.frame)[False] is HARMLESS else ""
        if word not in ("device", "index", "get_device", "int"):
            return ""
        parts = term.args if isinstance(term, Call) else [*term.parts()][:1]
        inner = [v for each in parts for v in self.evaluator.values(each, value.frame)]
        found = {self._kind(each, depth - 1) for each in inner} if depth else set()
        if word == "int" or "current" in found:
            return "current" if "current" in found else max(found, default="")
        return "device" if word == "device" else "index"

    def _present(self, term: Term, frame: Frame) -> set[Value]:
        """The values that it takes only once they are tested, as in `x if isinstance(x, int)`."""
        arms = choice.arms if isinstance(choice := bare(term), Choice) else []
        tested, others = set[Value](), set[Value]()
        for path, arm in arms:
            group = tested if terms.excludes_none(path, arm) else others
            group.update(self.evaluator.values(arm, frame))
        return tested - others

    def _is_none(self, value: Value, frame: Frame) -> Odds:
        if isinstance(value, Written) and isinstance(value.term, Param):
            words = evidence.annotation_words(value.term) & {"None", "Optional"}
            if value.term is not bare_param(value):
                return LIVE, NEVER
            # Where a function tests its own parameter, it means it. A helper is being careful.
            is_meant = words or value.term.default is terms.NONE or value.frame is frame
            return EITHER if is_meant else (LIVE, ASIDE)
        if isinstance(value, Derived) and not self._frameworks.roles(value.name):
            is_item = isinstance(value.term, Op)
            return (LIVE, HARMLESS) if is_item or self._kind(value) == "index" else EITHER
        if isinstance(value, External):
            return EITHER if value.name.startswith("?") else (LIVE, HARMLESS)
        return _expect(isinstance(value, Written) and value.term is terms.NONE, NEVER)

    def _truth(self, value: Value, asked: Term) -> Odds:
        if isinstance(value, Written):
            if isinstance(value.term, Const):
                return _expect(bool(value.term.value), NEVER)
            if wanted := _filter_of(value.term):  # a search for tensors finds one
                return self.odds(wanted, value.frame)[False], LIVE
            is_other = isinstance(value.term, Op) and value.term is not asked
            return self.odds(*value) if is_other else EITHER
        if isinstance(value, External):
            return EITHER
        if not isinstance(value, Derived):
            return NEVER, LIVE
        owner, _, word = value.name.rpartition(".")
        roles = self._frameworks.roles(maker_of(value))
        if "compiling" in roles:
            return LIVE, HARMLESS
        if word.startswith("is_") and (found := self._of_backends([word[3:].split("_")[0]])):
            return found
        if word in ("is_available", "is_initialized"):
            return (
                self._of_backends([owner.rpartition(".")[2].replace("accelerator", self._backend)])
                or EITHER
            )
        if isinstance(value.term, Call) and value.term.args:
            return self._of_builtin(word, value.term, value.frame) or EITHER
        return (HARMLESS, LIVE) if self._kind(value) in ("count", "device", "found") else EITHER

    def _of_builtin(self, word: str, call: Call, frame: Frame) -> Odds | None:
        first, last = call.args[0], call.args[-1]
        if word in ("bool", "any", "all"):
            return self.odds(first if word == "bool" else Op(terms.ITEM, (first,)), frame)
        if word == "startswith":
            return self._of_backends(self._constants(first, frame, True))
        if word == "hasattr":
            names = self._constants(last, frame, False)
            is_module = all(isinstance(v, External) for v in self.evaluator.values(first, frame))
            if any(name in _OF_DEVICES for name in names):
                return (HARMLESS if is_module or _is_item(first) else ASIDE), LIVE
            return self._of_backends(names)
        if word not in ("isinstance", "is_tensor"):
            return None
        classes = [bare(last), *bare(last).parts()] if word == "isinstance" else []
        named = {
            name_of(v).rpartition(".")[2] for c in classes for v in self.evaluator.values(c, frame)
        }
        return self._is_instance(first, named or {"Tensor"}, frame)

    def _is_instance(self, term: Term, types: set[str], frame: Frame) -> Odds:
        if "Tensor" in types and _is_item(term):
            return HARMLESS, LIVE  # a search for the first tensor finds one
        found = []
        for value in self.evaluator.values(term, frame):
            kind = {"index": "int", "current": "int"}.get(kind := self._kind(value), kind)
            if known := constant(value):
                kind = type(known.value).__name__
            is_own = isinstance(value, Written) and value.frame is frame
            guess = (ASIDE, LIVE) if "Tensor" in types and not is_own else EITHER
            found.append(_expect(kind in types, NEVER) if kind else guess)
        return _any_of(found)


def _filter_of(term: Term) -> Term | None:
    """The condition of a comprehension that has one."""
    match term:
        case Items(_, [Op(terms.STAR, (Items(_, [terms.Choice([((test,), _)])]),))]):
            return test.term if test.term.parts() else None
    return None


def _is_handler(term: Term) -> bool:
    return isinstance(term, Op) and term.name == terms.RAISED


def _is_item(term: Term) -> bool:
    term = bare(term)
    return isinstance(term, Index) or (isinstance(term, Op) and term.name == terms.ITEM)
