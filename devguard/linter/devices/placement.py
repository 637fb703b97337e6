"""Where a value is: the devices that a tensor may be on, or that a device argument may name."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from devguard.linter.devices import evidence, model
from devguard.linter.devices.model import CURRENT, ELSEWHERE, HOST, Device, Devices, Fixed, Of
from devguard.linter.semantic.evaluator import Evaluator, bare_param
from devguard.linter.semantic.memo import Memo
from devguard.linter.semantic.values import (
    OVER_BUDGET,
    UNKNOWN,
    Derived,
    External,
    Frame,
    Instance,
    Value,
    Written,
    name_of,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import Attr, Call, Const, Items, Op, Param, Term


class Spot(NamedTuple):
    device: Device
    made: Written | None = None  # the call that put a tensor there
    is_sure: bool = True  # else it passed through a function of the project's that was not read
    is_from_method: bool = False  # a method of the function's own object returned it


Spots = frozenset[Spot]
NOWHERE: Spots = frozenset()
_ELSEWHERE: Spots = frozenset([Spot(ELSEWHERE)])
_NUMERIC = ("builtins.", "math.", "triton.cdiv", "triton.next_power_of_2", "triton.language.")
_CONDITIONS = ("Not", "Is", "IsNot", "In", "NotIn", terms.SLICE)


def devices_of(spots: Iterable[Spot]) -> Devices:
    return frozenset([spot.device for spot in spots])


class Placement:
    """`current` gives the devices that may be current at a call."""

    def __init__(self, evaluator: Evaluator, current: Callable[[Call, Frame], Devices]) -> None:
        self.evaluator, self._current = evaluator, current
        self._frameworks = evaluator.frameworks
        self.forget()

    def forget(self) -> None:
        """For when more has been learnt of the current device."""
        self._memo = Memo[Spots](self._place, NOWHERE, frozenset([Spot(model.OVER_BUDGET)]))

    def tensor(self, term: Term, frame: Frame) -> Spots:
        """Empty for a number. A value that holds several tensors is wherever they are."""
        return NOWHERE if term is terms.NONE else self._memo(terms.bare(term), frame, False)

    def device(self, term: Term, frame: Frame) -> Spots:
        """As a device argument. None and a negative index name the current one."""
        return self._memo(terms.bare(term), frame, True) or _ELSEWHERE

    def _place(self, term: Term, frame: Frame, is_device: bool) -> Spots:
        found = [self._of(each, is_device) for each in self.evaluator.values(term, frame)]
        return found[0] if len(found) == 1 else NOWHERE.union(*found)

    def _all(self, parts: Iterable[Term], frame: Frame) -> Spots:
        return NOWHERE.union(*[self.tensor(each, frame) for each in parts])

    def _beside(self, parts: Iterable[Term], frame: Frame) -> Spots:
        """What is computed from several tensors is on the device of the first that is on a GPU."""
        found = NOWHERE
        for each in parts:
            spots = self.tensor(each, frame) - {Spot(CURRENT)}  # "cuda" itself is no tensor
            if (spots and not found - {Spot(HOST)}) or _is_better(spots, found):
                found = spots
        return found

    def _of(self, value: Value, is_device: bool) -> Spots:
        if isinstance(value, Written):
            return self._written(value, is_device)
        if isinstance(value, Derived):
            term, frame = value.term, value.frame
            if isinstance(term, Call):
                return self._result(value.name, term, frame, is_device)
            if not isinstance(term, Attr):
                return self._memo(terms.bare(next(iter(term.parts()))), frame, is_device)
            if term.name == "type":
                return frozenset([Spot(CURRENT)]) if is_device else NOWHERE
            if term.name in evidence.SIZES:
                return NOWHERE
            return self._memo(
                terms.bare(term.base), frame, is_device and term.name in ("index", "id")
            )
        if isinstance(value, Instance):
            return self._object(value)
        if value is OVER_BUDGET:
            return frozenset([Spot(model.OVER_BUDGET)])
        if isinstance(value, External) and value.name.startswith("?"):
            return frozenset([Spot(ELSEWHERE, None, False)])
        return NOWHERE

    def _object(self, instance: Instance) -> Spots:
        """It is where its arguments are, unless it keeps only what it has allocated itself."""
        if not (made := instance.made):
            return _ELSEWHERE
        given = self._all(made.term.parts(), made.frame)
        if not devices_of(given) <= {HOST, ELSEWHERE}:
            return given
        runs = self.evaluator.classes.initialisers(instance)
        kept = NOWHERE.union(*(self._all((s.value for s in r.scope.stores), r) for r in runs))
        return kept if model.is_own(devices_of(kept)) else given

    def _written(self, value: Written, is_device: bool) -> Spots:
        term, frame = value
        if isinstance(term, Const):
            return self._named(term.value, is_device)
        if isinstance(term, Param):
            if not is_device and evidence.is_number(bare_param(value), frame.scope):
                return NOWHERE
            if is_device and (case := evidence.parametrised(frame.scope).get(term.name)):
                return self.device(case, frame.function.closure)
            is_optional = is_device and term.default is terms.NONE
            return frozenset([Spot(Of(frame.definition.id, term.name, is_optional))])
        if isinstance(term, Items):
            return self._all(term.items, frame)
        assert isinstance(term, Op)
        if term.name == terms.FORMAT and is_device:  # f"cuda:{index}"
            fields = [each for each in term.operands if not isinstance(each, Const)]
            return self.device(fields[-1], frame) if fields else _ELSEWHERE
        if is_device or term is terms.OPAQUE:
            return _ELSEWHERE
        is_plain = term.name in _CONDITIONS or term.name == terms.FORMAT
        if term.name == "Add" and any(isinstance(terms.bare(t), Items) for t in term.operands):
            return self._all(term.operands, frame)
        return NOWHERE if is_plain else self._beside(term.operands, frame)

    def _named(self, value: object, is_device: bool) -> Spots:
        device: Device | None = None
        if isinstance(value, str):
            kind, _, number = value.partition(":")
            if kind in self._frameworks.backends:
                device = Fixed(int(number)) if number.isdecimal() else CURRENT
            device = HOST if kind in ("cpu", "meta") else device
        elif is_device:
            device = Fixed(value) if isinstance(value, int) and value >= 0 else CURRENT
        return frozenset([Spot(device)]) if device else NOWHERE

    def _result(self, name: str, call: Call, frame: Frame, is_device: bool) -> Spots:
        roles, word = self._frameworks.roles(name), name.rpartition(".")[2]
        base = call.func.base if isinstance(call.func, Attr) and name[0] in "?" else None
        if isinstance(call.func, Attr) and self._frameworks.roles(name.rpartition(".")[0]):
            base = call.func.base
        if "current-device" in roles:
            # Read on import, it stands for the one GPU that a script works on.
            is_import = frame.root.definition.is_module
            return _spots([CURRENT] if is_import else self._current(call, frame))
        if name == "torch.device" or "device-objects" in roles:
            given = call.arguments[-1:]
            return self.device(given[0], frame) if given else frozenset([Spot(CURRENT)])
        if roles & {"current-stream", "default-stream", "new-stream"}:
            given = [*call.args[:1], *filter(None, [call.keywords.get("device")])]
            return self._made(given[0] if given else terms.NONE, call, frame, False)
        if "device-queries" in roles:
            return NOWHERE
        if word in ("int", "str") and is_device and call.args:
            return self.device(call.args[0], frame)
        if "lazy-callers" in roles and call.args:
            functions = map(name_of, self.evaluator.values(call.args[0], frame))
            is_numeric = all(each.startswith(_NUMERIC) for each in functions)
            return NOWHERE if is_numeric else self._all(call.args, frame)
        if word in evidence.SIZES or (name.startswith(_NUMERIC) and word not in ("sum", "abs")):
            return NOWHERE
        if base and (moved := self._moved(word, base, call, frame)):
            return moved
        if "host-makers" in roles or _is_true(call.keywords.get("pin_memory")):
            return frozenset([Spot(HOST)])
        default = self._beside([base, *call.arguments] if base else call.arguments, frame)
        default = frozenset([Spot(HOST)]) if "allocators" in roles else default
        if given_device := call.keywords.get("device") or self._spread_device(call, frame):
            return self._made(given_device, call, frame, True, default)
        if "array-makers" in roles | self._frameworks.roles(name.partition(".")[0]):
            is_new = "array-makers" in roles or devices_of(default) <= {HOST}
            return self._made(terms.NONE, call, frame, True) if is_new else default
        if "allocators" in roles and call.spread:
            return self._all(call.spread, frame) or _ELSEWHERE
        if "like-allocators" in roles or word in evidence.NEW:
            return frozenset(s._replace(made=s.made or Written(call, frame)) for s in default)
        if is_device and devices_of(default) == {HOST}:  # `os.environ.get("DEVICE", "cpu")`
            return default | _ELSEWHERE
        if self._is_unread(call, frame):
            return frozenset(s._replace(is_sure=False) for s in default or _ELSEWHERE)
        if base and frame.definition.owner and [terms.bare(base)] == frame.scope.params[:1]:
            default = frozenset(s._replace(is_from_method=True) for s in default)
        # With nothing to go by, it may hand out a tensor that it keeps. A framework keeps none.
        may_keep = not call.arguments and name.partition(".")[0] not in self._frameworks.packages
        return default or (_ELSEWHERE if is_device or may_keep else NOWHERE)

    def _spread_device(self, call: Call, frame: Frame) -> Term | None:
        """As in `torch.empty(n, **factory_kwargs)`, where that dict is written out."""
        for each in call.spread:
            values = self.evaluator.values(each, frame)
            if values and all(map(_names_a_device, values)):
                return terms.Index(each, Const("device"))
        return None

    def _is_unread(self, call: Call, frame: Frame) -> bool:
        callees = self.evaluator.values(call.func, frame) if self.evaluator.is_local else ()
        return any(isinstance(each, External) and each.name[0] == UNKNOWN.name for each in callees)

    def _moved(self, word: str, base: Term, call: Call, frame: Frame) -> Spots:
        if word in ("cpu", "numpy", "pin_memory"):
            return frozenset([Spot(HOST)])
        target = call.keywords.get("device") or next(iter(call.args), None)
        if word in self._frameworks.backends:
            return self._made(target or terms.NONE, call, frame, True)
        if word == "type_as" and target:
            return self.tensor(target, frame)
        if word != "to" or not target:
            return NOWHERE
        before = self.tensor(base, frame)
        is_unclear = (
            before and devices_of(before) == {HOST} and isinstance(terms.bare(target), Param)
        )
        if self._is_dtype(target, call, frame) and not is_unclear:
            return before
        return self._made(target, call, frame, True, before)

    def _is_dtype(self, target: Term, call: Call, frame: Frame) -> bool:
        """The one argument of `.to()` is a dtype, unless it is seen to be a device or a tensor."""
        if call.keywords.keys() & {"device", "dtype"} or len(call.args) > 1:
            return False
        values = self.evaluator.values(target, frame)
        return not any(self._is_place(v) for v in values if isinstance(v, Written | Derived))

    def _is_place(self, value: Written | Derived) -> bool:
        term, scope = value.term, value.frame.scope
        if isinstance(term, Param) and isinstance(value, Written):
            param = bare_param(value)
            return evidence.is_device(param, scope) or evidence.is_tensor(param, scope)
        if isinstance(term, Const | Attr):
            return term.name in ("device", "index") if isinstance(term, Attr) else bool(term.value)
        if isinstance(term, Op) and term.name == terms.FORMAT:
            return True
        is_device = isinstance(value, Derived) and value.name.endswith("device")
        return is_device or any(spot.made for spot in self.tensor(term, value.frame))

    def _made(
        self, device: Term, call: Call, frame: Frame, is_tensor: bool, default: Spots = NOWHERE
    ) -> Spots:
        if default and terms.bare(device) is terms.NONE:
            return default
        values = self.evaluator.values(device, frame)
        # Another library's constant stands for the one GPU that a script or a test works on.
        is_constant = values and all(type(v) is External and v.name[0] != "?" for v in values)
        spots, found = self.device(terms.NONE if is_constant else device, frame), set[Spot]()
        is_given = any(model.is_given(spot.device) for spot in spots)
        for spot in spots:
            is_fallback = is_given and not model.is_given(spot.device)  # `device or "cuda"`
            made = (spot.made or Written(call, frame)) if is_tensor and not is_fallback else None
            where = self._current(call, frame) if spot.device == CURRENT else [spot.device]
            found |= {Spot(_required(each), made, spot.is_sure) for each in where}
        return frozenset(found)


def _required(device: Device) -> Device:
    return device._replace(is_optional=False) if isinstance(device, Of) else device


def _spots(devices: Iterable[Device]) -> Spots:
    return frozenset(map(Spot, devices))


def _names_a_device(value: Value) -> bool:
    keys = value.term.keys if isinstance(value, Written) and isinstance(value.term, Items) else []
    return any(isinstance(each, Const) and each.value == "device" for each in keys)


def _is_true(term: Term | None) -> bool:
    return isinstance(term, Const) and term.value is True


def _is_better(spots: Spots, found: Spots) -> bool:
    """A tensor that the code has made says more than a parameter, which may be a number."""
    return any(s.made and s.device != HOST for s in spots) and not any(s.made for s in found)
