"""What entering a context manager, or calling `set_device`, does to the current device."""

from collections.abc import Iterable

from devguard.analysis.conventions import helper_behind
from devguard.analysis.devices import Devices, Place, annotation_names
from devguard.analysis.excuses import Excuse, Excuses
from devguard.analysis.resolver import Resolver, placed
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Const,
    Local,
    Param,
    Term,
    Where,
    bare,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.tracking import tracked
from devguard.analysis.values import (
    Definition,
    Frame,
    Function,
    Instance,
    Outside,
    Result,
    Tests,
    Value,
)
from devguard.summary import NO_EFFECT, Effect, Kind

_SKIPPED = "is skipped on a condition other than the device"
END = 1 << 60  # an offset past every call


class Contexts:
    def __init__(self, resolver: Resolver, devices: Devices) -> None:
        self._resolver = resolver
        self._devices = devices
        self._packs = resolver.packs
        self._switch_words = self._packs.words("set-device", "set-stream", "pop-device")
        self._switch_words |= {"enter_context", "__enter__", "__exit__", "close"}
        self._switch_words |= resolver.package.setters

    def at(self, where: Where, offset: int, frame: Frame) -> Effect:
        """The effect of all that the function has entered or switched by this point."""
        layers = [self.entering(context, frame) for context in where.contexts]
        for call in reversed(self.switches(frame.definition)):
            effect = self._switched(call, where, frame) if call.at < offset else NO_EFFECT
            if effect.kind is Kind.IDLE:  # put back
                break
            if effect.decides:
                layers.insert(len(call.where.contexts), effect)
                break
        result = NO_EFFECT
        for layer in layers:
            result = layer.inside(result)
        return result

    @tracked([])
    def switches(self, definition: Definition) -> list[Call]:
        """The calls that may change the device or the stream for the code after them."""
        words, imports = self._switch_words, definition.module.outline.imports
        return [
            call
            for call in definition.scope.calls
            if (name := last_name(bare(call.func))) in words
            or (name in imports and imports[name][-1].name in words)
        ]

    def _switched(self, call: Call, where: Where, frame: Frame) -> Effect:
        """What an earlier call still does for code at `where`."""
        name = last_name(call)
        ended = [each for each in call.where.contexts if each not in where.contexts]
        if name == "close":
            is_stack = "ExitStack" in map(last_name, walk(call.func))
            return Effect(Kind.IDLE) if is_stack else NO_EFFECT
        if name == "enter_context":
            effect = self.entering(call.args[0], frame) if call.args and not ended else NO_EFFECT
        elif name in ("__enter__", "__exit__") and isinstance(call.func, Attr):
            effect = self.entering(call.func.base, frame)
            if name == "__exit__" and effect.decides:
                return Effect(Kind.IDLE)
        elif any(self.entering(each, frame).decides for each in ended):
            return NO_EFFECT
        else:
            effect = self.either(self._set(v, call, frame) for v in self._callees(call, frame))
            effect = effect._replace(written=spelling(call))
        if not effect.decides:
            return effect if name != "enter_context" else NO_EFFECT
        excuses = Excuses(self._resolver, effect.subjects)
        own = [test for test in call.where.path if test not in where.path]
        always = all(excuses.when(test.term, not test.truth, frame) for test in own)
        return effect if always else NO_EFFECT

    def _callees(self, call: Call, frame: Frame) -> list[Value]:
        return self._resolver.values(call.func, frame)

    def _set(self, callee: Value, call: Call, frame: Frame) -> tuple[Effect, Tests]:
        roles, argument = self._packs.roles(callee.name), next(iter(call.arguments), None)
        if isinstance(callee, Function) and frame.depth < 3:
            return self._on_return(self._resolver.enter(callee, call, frame)), ()
        if "pop-device" in roles:
            return Effect(Kind.IDLE, "puts the device back"), ()
        if argument and "set-device" in roles:
            return self._selecting(self._devices.places(argument, frame), call, frame), ()
        if argument and "set-stream" in roles:
            return self._selecting(self.stream_places(argument, frame), call, frame), ()
        return NO_EFFECT, ()

    def _on_return(self, frame: Frame) -> Effect:
        index = frame.definition.index
        return self.either(
            (self.at(Where(index, path), END, frame), placed(path, frame))
            for path, _ in frame.definition.scope.returns
        )

    def either(self, options: Iterable[tuple[Effect, Tests]]) -> Effect:
        """A guard, if some option is one and each other has an excuse for not being."""
        options = list(options)
        guards = [effect for effect, _ in options if effect.kind is Kind.GUARD]
        others = [(effect, tests) for effect, tests in options if effect.kind is not Kind.GUARD]
        if guards:
            subjects = frozenset[str]().union(*(guard.subjects for guard in guards))
            excuses = Excuses(self._resolver, subjects)
            others = [(effect, tests) for effect, tests in others if not excuses.of(tests)]
            if not others:
                return guards[0]._replace(subjects=subjects)
        wrong = [effect for effect, _ in others if effect.why]
        skipped = Effect(why=_SKIPPED) if guards else None
        return wrong[0] if wrong else skipped or NO_EFFECT

    @tracked(NO_EFFECT)
    def entering(self, term: Term, frame: Frame) -> Effect:
        options = self._resolver.options(term, frame)
        effect = self.either((self._enter(value), tests) for value, tests in options)
        helper = (
            helper_behind(self._resolver.package, term, frame)
            if effect.kind is Kind.GUARD
            else None
        )
        return Effect(
            effect.kind, effect.why, spelling(term), helper, effect.subjects | {last_name(term)}
        )

    def _enter(self, value: Value) -> Effect:
        if isinstance(value, Outside) and value.name.endswith(".device"):
            return Effect(Kind.IDLE, "only sets where new tensors are made")
        if isinstance(value, Instance):
            return self._enter_instance(value)
        if not isinstance(value, Result) or isinstance(value.callee, Result):
            return NO_EFFECT
        if value.name.endswith("ExitStack") and value.frame.site:  # filled by a helper
            return self._on_return(value.frame)
        if not isinstance(value.callee, Function):
            return self._enter_known(self._packs.roles(value.name), value.call, value.frame)
        if value.frame.depth > 6:
            return NO_EFFECT
        frame = self._resolver.enter(value.callee, value.call, value.frame)
        return self.either(
            (self.at(where, offset, frame), placed(where.path, frame))
            for where, offset, _ in frame.definition.scope.yields
        )

    def _enter_instance(self, instance: Instance) -> Effect:
        if instance.made and self._resolver.inherits(instance.definition, "guards"):
            call, frame = instance.made
            for method, _ in self._resolver.attribute(instance, "__init__"):
                if isinstance(method, Function):
                    frame = self._resolver.enter(method, call, frame)
                    calls = method.definition.scope.calls
                    call = next((each for each in calls if last_name(each) == "__init__"), call)
                    break
            return self._enter_known(frozenset(["guards"]), call, frame)
        for method, _ in self._resolver.attribute(instance, "__enter__"):
            if isinstance(method, Function) and (not instance.made or instance.made[1].depth < 6):
                depth = instance.made[1].depth + 1 if instance.made else 1
                return self._on_return(Frame(method.definition, receiver=instance, depth=depth))
        return NO_EFFECT

    def _enter_known(self, roles: frozenset[str], call: Call, frame: Frame) -> Effect:
        argument = next(iter(call.arguments), None)
        if "false-guards" in roles:
            return Effect(Kind.IDLE, "only sets where new tensors are made")
        if "graph-captures" in roles:
            stream = call.argument(2, "stream")
            if stream is None:
                return Effect(Kind.WRONG, "switches to the device of the first capture")
            places = self.stream_places(stream, frame)
        elif "new-stream" in roles:
            places = self._devices.places(argument, frame) if argument else {Place.CURRENT}
        elif "any-guards" in roles:
            places = self._any_places(argument, frame) if argument else {Place.GIVEN}
        elif argument and "guards" in roles:
            if self._is_tensor(argument, frame):
                return Effect(Kind.IDLE, "is given a tensor, not its device, and so does nothing")
            places = self._devices.places(argument, frame)
            if (
                Place.GIVEN in places
                and Place.CURRENT in places
                and self._opts_out(argument, call, frame)
            ):
                return Effect(why=_SKIPPED)
        elif argument and "tensor-guards" in roles:
            places = self._devices.tensor_places(argument, frame)
        elif argument and "stream-guards" in roles:
            places = self.stream_places(argument, frame)
        else:
            return NO_EFFECT
        return self._selecting(places, call, frame)

    def _opts_out(self, argument: Term, call: Call, frame: Frame) -> bool:
        """`x.device if flag else -1`, where the flag has nothing to do with the device."""
        choice, excuses = bare(argument), Excuses(self._resolver, _subjects(call, frame))
        return isinstance(choice, Choice) and any(
            isinstance(bare(arm), Const) and path and not excuses.of(placed(path, frame))
            for path, arm in choice.arms
        )

    def _any_places(self, argument: Term, frame: Frame) -> set[Place]:
        places = self._devices.places(argument, frame)
        return self._devices.tensor_places(argument, frame) if Place.GIVEN in places else places

    def _is_tensor(self, term: Term, frame: Frame) -> bool:
        origin = bare(term)
        if isinstance(origin, Param) and isinstance(
            given := frame.arguments.get(origin.name), tuple
        ):
            return (
                isinstance(term, Local)
                and not frame.definition.scope.calls[1:]
                and self._is_tensor(*given)
            )
        if isinstance(origin, Call):
            return bool(
                {"allocators", "like-allocators"} & self._resolver.roles(origin.func, frame)
            )
        annotated = isinstance(origin, Param) and annotation_names(origin) - {"torch"} == {"Tensor"}
        return annotated or (isinstance(term, Local) and () in term.tensor_uses)

    def stream_places(self, term: Term, frame: Frame) -> set[Place]:
        """The devices that a stream may belong to."""
        found: set[Place] = set()
        for value in self._resolver.values(term, frame):
            roles = self._packs.roles(value.name)
            if isinstance(value, Result) and roles & {
                "current-stream",
                "default-stream",
                "new-stream",
            }:
                found |= self._devices.of_stream(value)
            else:
                found |= self._devices.places(term, frame) - {Place.HOST} or {Place.GIVEN}
        return found

    def _selecting(self, places: set[Place], call: Call, frame: Frame) -> Effect:
        if Place.GIVEN in places:
            return Effect(Kind.GUARD, subjects=_subjects(call, frame))
        if Place.FIXED in places:
            return Effect(Kind.WRONG, "selects a fixed device")
        return Effect(Kind.IDLE, "selects the device that is already current")

    def is_already_right(self, where: Where, frame: Frame) -> bool:
        """Whether this code only runs when the right device is current, or on a single GPU."""
        words = self._packs.words("current-device", "device-count")
        tests = [t for t in where.path if not words.isdisjoint(map(last_name, walk(t.term)))]
        return Excuses(self._resolver).of(placed(tuple(tests), frame)) is Excuse.ALREADY_RIGHT


def _subjects(call: Call, frame: Frame) -> frozenset[str]:
    found = {last_name(term) for term in walk(call)}
    while frame.site:
        call, frame = frame.site
        found.update(map(last_name, walk(call)))
    return frozenset(found - {""})
