"""What entering or leaving a context manager, or calling a setter, does to the state."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from devguard.linter.devices import evidence, model
from devguard.linter.devices.backends import CUDA
from devguard.linter.devices.model import CURRENT, HOST, Ambient, Cause, Devices, Helper, Of
from devguard.linter.devices.placement import devices_of
from devguard.linter.devices.state import Current, Saved, Situation, State, joined
from devguard.linter.semantic import names
from devguard.linter.semantic.classes import annotation_values
from devguard.linter.semantic.evaluator import may_be_none
from devguard.linter.semantic.values import (
    OVER_BUDGET,
    Derived,
    External,
    Frame,
    Instance,
    Suspended,
    Value,
    Written,
    maker_of,
    name_of,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Index,
    Name,
    Param,
    Path,
    Term,
    bare,
    last_name,
    spelling,
)

if TYPE_CHECKING:
    from devguard.linter.devices.flow import Flow

_GUARDS = frozenset(("guards", "tensor-guards", "any-guards"))
_CONTEXTS = _GUARDS | {
    "guard-tables",
    "false-guards",
    "stream-guards",
    "graph-captures",
    "new-stream",
}


class Contexts:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._evaluator = flow, flow.evaluator
        self._roles = flow.evaluator.frameworks.roles
        self._calls: dict[tuple[Value, str], Call] = {}

    def may_switch(self, term: Term, frame: Frame) -> bool:
        for value in self._flow.plain.values(term, frame):
            if isinstance(value, Instance):
                inner = self._method(value, "__enter__", frame)
                if inner and not self._flow.is_still(inner):
                    return True
                value = value if inner else self._as_base(value)
            if isinstance(value, Suspended) and not self._flow.is_still(value.frame):
                return True
            name = value.name if isinstance(value, Derived) else ""
            if value is OVER_BUDGET or self._roles(name) & _CONTEXTS:
                return True
        return False

    def enter(self, term: Term, frame: Frame, state: State, key: Hashable = None) -> State:
        """Without a `key`, the context is its own."""
        values = self._evaluator.values(term, frame)
        if not all(map(self._is_foreign, values)):
            values = tuple(each for each in values if not self._is_foreign(each))
        cause = Cause(spelling(term), helper=_helper(term, frame))
        options = [self._enter(each, frame, state, key or each, cause) for each in values]
        found = joined(*options) or state
        if len(values) > 1 and any(each.current.cause == cause for each in found):
            skipped = cause._replace(flaw="may switch nothing")
            found = joined(
                s.change(cause=skipped) if s in state and _is_unset(s) else s for s in found
            )
        return found

    def _enter(
        self, value: Value, frame: Frame, state: State, key: Hashable, cause: Cause
    ) -> State:
        def saved(closer: Value | None = None) -> State:
            return tuple(each.push(Saved(key, each.current, closer)) for each in state)

        if isinstance(value, Suspended):
            return _credited(self._flow.run(value.frame, saved(value)).yielded, state, cause)
        if isinstance(value, Instance):
            if inner := self._method(value, "__enter__", frame):
                pushed = saved(value._replace(entered=inner))
                return _credited(self._flow.run(inner, pushed).returned, state, cause)
            value = self._as_base(value)
        if value is OVER_BUDGET:
            spent = cause._replace(flaw=f"is not known to be a guard: {model.OVER_BUDGET.reason}")
            return tuple(each.change(cause=spent) if _is_unset(each) else each for each in state)
        if not isinstance(value, Derived):
            return state
        call, roles = value.term, self._roles(maker_of(value))
        if isinstance(call, Index) and "guard-tables" in self._roles(value.name):
            return self.set_device(call.key, (), value.frame, saved(), cause, None)
        if isinstance(call, Attr) and call.name == "device" and self._is_array(call, value.frame):
            return self.set_device(call, (), value.frame, saved(), cause, None)
        if "false-guards" in roles or (isinstance(call, Attr) and call.name == "device"):
            return _idle(state, cause, "only sets where new tensors are made")
        if not isinstance(call, Call):
            return state
        if roles & _GUARDS and self._is_foreign(value):
            return _idle(state, cause, f"cannot switch a device of type `{self._flow.backend}`")
        if roles & _GUARDS:
            return self._guard(call, value.frame, roles, saved(), cause)
        stream = call.keywords.get("stream") or next(
            iter(call.args["graph-captures" in roles :]), None
        )
        if "graph-captures" in roles and (stream is None or stream is terms.NONE):
            flawed = cause._replace(flaw="selects the device of the process's first capture")
            return tuple(each.change(device=model.FIRST_CAPTURE, cause=flawed) for each in saved())
        if roles & {"stream-guards", "graph-captures"} and stream:
            return self.set_stream(stream, value.frame, saved(), cause, None)
        if "new-stream" in roles:
            return self.set_stream(call, value.frame, saved(), cause, None)
        return state

    def _is_array(self, device: Attr, frame: Frame) -> bool:
        """A CuPy array's device is a guard, and a tensor's is not. Else the imports decide."""
        packages, origins = self._evaluator.frameworks.words("array-packages"), set[str]()
        for each in self._evaluator.values(device.base, frame):
            named = [each]
            if isinstance(each, Written) and isinstance(each.term, Param):
                named = annotation_values(self._evaluator, each.term, each.frame)
            origins.update(name_of(one).partition(".")[0] for one in named)
        known = origins & {*packages, "torch"}
        known = known or {w for w in (*packages, "torch") if frame.definition.module.mentions(w)}
        return bool(known) and "torch" not in known

    def _is_foreign(self, guard: Value) -> bool:
        """Code that names no backend may serve any, so only another backend can tell."""
        owner, backend = maker_of(guard).split(".")[-2:][0], self._flow.backend
        return backend not in (CUDA, owner) and owner in self._evaluator.frameworks.backends

    def _as_base(self, instance: Instance) -> Value:
        """A subclass of another library's context is that context, as its `__init__` makes it."""
        classes = self._evaluator.classes
        bases = [b.name for b in classes.lineage(instance.of) if isinstance(b, External)]
        calls = [
            Written(call, frame)
            for frame in classes.initialisers(instance)
            for call in frame.scope.calls
            if last_name(call.func) == "__init__"
        ]
        made = calls[-1] if calls else instance.made
        return Derived(bases[0], *made) if bases and made else instance

    def _method(self, instance: Instance, name: str, frame: Frame) -> Frame | None:
        call = self._calls.setdefault(
            (instance, name), Call(terms.OPAQUE, [], {}, [], 0, 0, (), None)
        )
        found = self._evaluator.classes.attribute(instance, name)
        return self._evaluator.enter(found[0], call, frame) if found else None

    def _guard(
        self, call: Call, frame: Frame, roles: frozenset[str], state: State, cause: Cause
    ) -> State:
        if not call.arguments:
            return _idle(state, cause, "selects the device that is already current")
        argument = call.arguments[0]
        if "guards" in roles and self._is_tensor(argument, frame):
            return _idle(state, cause, "is given a tensor, not its device, and switches nothing")
        return self.set_device(argument, call.path, frame, state, cause, None)

    def _is_tensor(self, term: Term, frame: Frame) -> bool:
        values = self._evaluator.values(term, frame)
        return bool(values) and all(
            (
                isinstance(each, Written)
                and isinstance(each.term, Param)
                and evidence.is_tensor(each.term, each.frame.scope)
            )
            or self._roles(maker_of(each)) & {"allocators", "like-allocators"}
            for each in values
        )

    def set_device(
        self, term: Term, path: Path, frame: Frame, state: State, cause: Cause, by: Written | None
    ) -> State:
        devices = devices_of(self._flow.placement.device(term, frame))
        if terms.excludes_none(path, term) or _is_dereferenced(term, path, frame):
            has_none = any(map(may_be_none, self._evaluator.values(term, frame)))
            devices = frozenset(map(_required, devices)) - ({CURRENT} if has_none else set())
        if model.ELSEWHERE in devices and len(devices) > 1:  # such as an index that counts up
            devices = frozenset(
                d for d in devices if not isinstance(d, model.Fixed) or d == CURRENT
            )
        if devices <= {CURRENT, HOST}:
            return _idle(state, cause, "selects the device that is already current")
        return joined(self._switched(devices, state, cause, by))

    def _switched(
        self, devices: Devices, state: State, cause: Cause, by: Written | None
    ) -> Iterator[Situation]:
        among = devices if len(devices) > 1 else frozenset()
        for each in state:
            for device in sorted(devices, key=repr) if among else devices:
                if device in (CURRENT, HOST):
                    yield each.change(among=among)
                elif not isinstance(device, Ambient):
                    yield each.change(device=device, cause=cause, among=among, device_set_by=by)
                elif by or not _is_unset(each):  # it is put back
                    yield each.change(device=device, cause=None, among=among, device_set_by=None)
                else:
                    idle = _idle((each,), cause, "selects the device that is already current")
                    yield (each if among else idle[0]).change(among=among)

    def set_stream(
        self, term: Term, frame: Frame, state: State, cause: Cause, by: Written | None
    ) -> State:
        """Choosing a stream chooses its device too."""
        found: list[Situation] = []
        streams = list(self._flow.streams.of(term, frame))
        if isinstance(bare(term), Attr):  # None only until it is first made
            streams = [each for each in streams if each.kind != "none"]
        for stream in streams:
            is_callers = stream.kind in ("current", "none")
            for each in state:
                each = each.change(stream=None if is_callers else stream)
                each = each.change(stream_set_by=None if is_callers else by)
                for device in stream.devices or [CURRENT]:
                    is_same = device == CURRENT or (isinstance(device, Ambient) and _is_unset(each))
                    found.append(each if is_same else each.change(device=device, cause=cause))
        return joined(found) or state

    def leave(self, keys: tuple[Hashable, ...], frame: Frame, state: State) -> State:
        done, left = list[Situation](), list(state)
        while left:
            each = left.pop(0)
            position = max((n for n, s in enumerate(each.saved) if s.key in keys), default=-1)
            if position < 0:
                done.append(each)
            else:
                left += self._close(each, position, frame)
        return joined(done)

    def _close(self, situation: Situation, position: int, frame: Frame) -> State:
        _, before, closer = situation.saved[position]
        kept, inner = situation.saved[:position], situation.saved[position + 1 :]
        after = situation._replace(saved=(*kept, *inner))
        if isinstance(closer, Instance):
            exits = self._method(closer, "__exit__", frame)
            return self._flow.run(exits, (after,)).returned if exits else (after,)
        if isinstance(closer, Written) and isinstance(closer.term, Call):  # a callback
            return self._flow.calls.after(closer.term, closer.frame, (after,)) or (after,)
        assert before is not None
        if isinstance(closer, Suspended):
            start = Situation(before, kept, situation.facts)
            run = self._flow.run(closer.frame, (start,))
            if all(each[:2] == start[:2] for each in run.yielded):
                return (after,)
            return run.returned or (start,)
        return (after._replace(current=before),)


def subject(call: Call) -> Term:
    """What a setter is told to select: its first argument, or else its receiver."""
    func = bare(call.func)
    receiver = bare(func.base) if isinstance(func, Attr) else terms.NONE
    made_for = receiver.arguments if isinstance(receiver, Call) else []  # `Device(index).use()`
    return [*call.arguments, *made_for, receiver][0]


def _is_dereferenced(term: Term, path: Path, frame: Frame) -> bool:
    """Whether None would raise on this path anyway."""
    reads = frame.scope.sure_reads
    return any(read.base is term and path[: len(its)] == its for read, _, its in reads)


def _is_unset(situation: Situation) -> bool:
    return isinstance(situation.current.device, Ambient)


def _required(device: model.Device) -> model.Device:
    return device._replace(is_optional=False) if isinstance(device, Of) else device


def _idle(state: State, cause: Cause, flaw: str) -> State:
    """A guard further out still holds."""
    flawed = cause._replace(flaw=flaw, is_wrong=True)
    return tuple(each.change(cause=flawed) if _is_unset(each) else each for each in state)


def _credited(inside: State, outside: State, cause: Cause) -> State:
    """Names the helper, rather than what it calls."""
    before: set[Current] = {each.current for each in outside}

    def credit(each: Situation) -> Situation:
        inner = each.current.cause
        if inner is None or each.current in before:
            return each
        return each.change(cause=inner._replace(written=cause.written, helper=cause.helper))

    return joined(map(credit, inside)) or outside


def _helper(term: Term, frame: Frame) -> Helper | None:
    """For `name(tensor)`, `name(tensor.device)` and `name(tensor.device.index)`."""
    call = bare(term)
    if not isinstance(call, Call) or not isinstance(call.func, Name) or len(call.arguments) != 1:
        return None
    argument, tail = bare(call.arguments[0]), ""
    while isinstance(argument, Attr) and argument.name in ("device", "index"):
        tail, argument = f".{argument.name}{tail}", bare(argument.base)
    is_usable = names.is_global(call.func, frame) and call.args
    return Helper(frame.definition.module.path, call.func.name, tail) if is_usable else None
