"""Which device a value names, and which device the tensors in an expression were made on."""

import re
from enum import Enum
from typing import NamedTuple

from devguard.analysis import names
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Const,
    Def,
    Free,
    Imported,
    Index,
    Items,
    Local,
    Op,
    Param,
    Term,
    alternatives,
    bare,
    children,
    is_starred,
    last_name,
    walk,
)
from devguard.analysis.tracking import tracked
from devguard.analysis.values import Definition, Frame, Outside, Plain, Result, Value


class Place(Enum):
    GIVEN = "whatever the caller chose"
    CURRENT = "the current device"
    FIXED = "a fixed device"
    HOST = "the host"


class Origin(NamedTuple):
    place: Place
    term: Term  # the allocation, or where the trail ends
    frame: Frame


_ACCELERATOR = re.compile(r"(?:cuda|xpu|npu|hip|musa|mlu)(:\d+)?")
_NOT_A_TENSOR = frozenset(
    ("shape", "dtype", "ndim", "device", "itemsize", "stride", "size", "numel", "element_size")
) | {"dim", "item", "is_contiguous", "is_cuda", "bit_length", "tolist", "cdiv", "next_power_of_2"}
_PLAIN = (Local, Choice, Items, Op)
_SAME_TENSOR = frozenset(("T", "mT", "data", "real", "imag", "grad"))
_TESTS = frozenset(("Is", "IsNot", "In", "NotIn", "Not", "text", "Slice"))
_NUMBER_NAME = re.compile(
    r"eps|alpha|beta|seed|value|(?:n|num|block|stride)_.*|.*_size|.*dtype", re.I
)


def literal_place(value: object) -> Place:
    if isinstance(value, str):
        named = _ACCELERATOR.fullmatch(value)
        return Place.HOST if not named else Place.FIXED if named[1] else Place.CURRENT
    return Place.FIXED if isinstance(value, int) and value >= 0 else Place.CURRENT


def device_argument(call: Call) -> Term | None:
    """The part of `f(device=d)`, `t.cuda(d)` or `t.to(d)` that names the device."""
    if "device" in call.keywords:
        return call.keywords["device"]
    moves = isinstance(call.func, Attr) and call.func.name in ("cuda", "to")
    return call.args[0] if moves and call.args else None


class Devices:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def places(self, term: Term, frame: Frame) -> set[Place]:
        """What a device, an index or a string such as "cuda" may select."""
        found: set[Place] = set()
        for each in alternatives(term):
            # Tensors are traced within their function: resolving them would parse every helper.
            if tensor := _tensor_behind(each):
                found |= self.tensor_places(tensor, frame)
            elif isinstance(each, Attr) and each.name == "index":
                found |= self.places(each.base, frame)
            elif isinstance(each, Attr) and each.name == "type":
                found.add(Place.CURRENT)
            else:
                for value in self._resolver.values(each, frame):
                    found |= self._value_places(value)
        return found or {Place.GIVEN}

    def _value_places(self, value: Value) -> set[Place]:
        if isinstance(value, Plain) and isinstance(value.term, Const):
            return {literal_place(value.term.value)}
        if isinstance(value, Plain) and isinstance(value.term, Op) and value.term.name == "text":
            return (
                self.places(value.term.operands[-1], value.frame) if value.term.operands else set()
            )
        if isinstance(value, Outside) and value.name.endswith(".device.type"):
            return {Place.CURRENT}
        if (
            isinstance(value, Outside)
            and value.owner
            and value.name.endswith((".index", ".device"))
        ):
            return self._value_places(value.owner)
        if isinstance(value, Result):
            if "current-device" in self._resolver.packs.roles(value.name):
                return {Place.CURRENT}
            if value.name in ("torch.device", "builtins.int", "builtins.str"):
                named = value.call.argument(1, "index") or value.call.argument(0, "type")
                return self.places(named, value.frame) if named else {Place.GIVEN}
        return {Place.GIVEN}

    def of_stream(self, read: Result) -> set[Place]:
        """Whose stream a call such as `current_stream(device)` gives."""
        device = read.call.argument(0, "device", "device_index")
        return self.places(device, read.frame) if device else {Place.CURRENT}

    def tensor_places(self, term: Term, frame: Frame) -> set[Place]:
        return {origin.place for origin in self.origins(term, frame)} or {Place.GIVEN}

    @tracked([])
    def origins(self, term: Term, frame: Frame) -> list[Origin]:
        """Where the tensors in this term come from. Empty for a number."""
        return list(dict.fromkeys(self._trace(term, frame)))

    def _all(self, terms: tuple[Term, ...], frame: Frame) -> list[Origin]:
        return [origin for term in terms for origin in self.origins(term, frame)]

    def _trace(self, term: Term, frame: Frame) -> list[Origin]:
        if isinstance(term, Const | Def) or (isinstance(term, Op) and term.name in _TESTS):
            return []
        if isinstance(term, Local | Choice | Items | Op):
            return self._all(children(term), frame)
        if isinstance(term, Index):
            return self.origins(term.base, frame)
        if isinstance(term, Call):
            return self._call(term, frame)
        if isinstance(term, Attr) and term.name in _SAME_TENSOR:
            return self.origins(term.base, frame)
        if isinstance(term, Attr) and (
            term.name in _NOT_A_TENSOR
            or _NUMBER_NAME.fullmatch(term.name)
            or self.is_library(term, frame)
        ):
            return []
        bindings: list[names.Binding] = []
        if isinstance(term, Param) and term.name in frame.arguments:
            bindings = [frame.arguments[term.name]]
        elif isinstance(term, Param) and _is_number(term):
            return []
        elif isinstance(term, Free):
            bindings = names.free_name(self._resolver.package, term.name, frame)
        if bindings:
            return [o for each in bindings if isinstance(each, tuple) for o in self.origins(*each)]
        return [] if isinstance(term, Imported) else [Origin(Place.GIVEN, term, frame)]

    def is_library(self, term: Term, frame: Frame) -> bool:
        """`torch.x` or `math.x`, as opposed to an attribute of some object."""
        while isinstance(term, Attr):
            term = bare(term.base)
        imports = frame.definition.module.outline.imports
        return isinstance(term, Imported) or (isinstance(term, Free) and term.name in imports)

    def _call(self, call: Call, frame: Frame) -> list[Origin]:
        name, func = last_name(call), call.func
        if name in _NOT_A_TENSOR or name in ("int", "float", "bool", "len"):
            return []
        if places := self.allocated_on(call, frame):
            return [Origin(place, call, frame) for place in sorted(places, key=lambda p: p.name)]
        if isinstance(func, Attr) and not self.is_library(func, frame):
            return self.origins(func.base, frame)
        if "like-allocators" in self._resolver.roles(func, frame):
            return self._all(call.args[:1], frame)
        return self._all(call.arguments, frame)

    def allocated_on(self, call: Call, frame: Frame) -> set[Place]:
        """Where this call puts its result, if the call itself says."""
        func, device = call.func, device_argument(call)
        method = func.name if isinstance(func, Attr) else ""
        if method == "to" and device and "device" not in call.keywords:
            named = any("dev" in last_name(each).lower() for each in walk(device, (Local, Choice)))
            if not named and not isinstance(bare(device), Const):
                return set()  # a dtype
        if device and not (isinstance(none := bare(device), Const) and none.value is None):
            return self.places(device, frame)
        if method in ("cuda", "xpu"):
            return {Place.CURRENT}
        pinned = call.keywords.get("pin_memory")
        if method in ("cpu", "pin_memory", "numpy") or (isinstance(pinned, Const) and pinned.value):
            return {Place.HOST}
        allocates = last_name(call) in self._resolver.packs.words("allocators")
        if allocates and "allocators" in self._resolver.roles(func, frame):
            spread = any(map(is_starred, call.args[1:]))
            return {Place.GIVEN if spread else Place.HOST}
        return set()

    def launched(self, call: Call, frame: Frame) -> list[Origin]:
        """The origins of the tensors among a call's arguments."""
        func, sizes = bare(call.func), self._sizes(frame.definition)
        grid = set(walk(func.key, _PLAIN)) if isinstance(func, Index) else set()
        tensors = [value for key, value in call.keywords.items() if not _NUMBER_NAME.fullmatch(key)]
        found = self._all((*call.args, *tensors), frame)
        return [
            o
            for o in found
            if not (isinstance(o.term, Param) and (o.term in sizes or o.term in grid))
        ]

    @tracked(set())
    def _sizes(self, function: Definition) -> set[Term]:
        """What the function uses as the shape of a new tensor, which shows it to be a number."""
        calls = [
            c
            for c in function.scope.calls
            if last_name(c) in self._resolver.packs.words("allocators")
        ]
        shapes = [c.args for c in calls if last_name(c) not in ("tensor", "as_tensor", "asarray")]
        return {term for args in shapes for argument in args for term in walk(argument, _PLAIN)}

    @tracked(False)
    def makes_its_own(self, frame: Frame) -> bool:
        """Whether the function, or one round it, puts a tensor on a fixed or current device."""
        return any(
            self.allocated_on(call, outer) & {Place.CURRENT, Place.FIXED}
            for outer in names.enclosing(frame)
            for call in outer.definition.scope.calls
            if "device" in call.keywords or last_name(call) in ("cuda", "xpu", "to")
        )


def _tensor_behind(term: Term) -> Term | None:
    """`t` for `t.device` and `t.get_device()`."""
    if isinstance(term, Call) and last_name(term) == "get_device" and isinstance(term.func, Attr):
        return term.func.base
    return term.base if isinstance(term, Attr) and term.name == "device" else None


def annotation_names(param: Param) -> set[str]:
    """The words of the annotation, quoted or not."""
    terms = list(walk(param.annotation)) if param.annotation else []
    quoted = " ".join(str(term.value) for term in terms if isinstance(term, Const))
    return {*map(last_name, terms), *re.findall(r"\w+", quoted)} - {""}


def _is_number(param: Param) -> bool:
    if words := annotation_names(param):
        return words <= {
            "int",
            "float",
            "bool",
            "str",
            "None",
            "Optional",
            "tuple",
            "torch",
            "dtype",
        }
    default = bare(param.default) if param.default else None
    has_number = isinstance(default, Const) and default.value is not None
    return has_number or bool(_NUMBER_NAME.fullmatch(param.name))
