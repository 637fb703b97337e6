"""What the checks and the fixer can ask of the model. One answers one question, and is dropped."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from devguard.linter.devices import evidence
from devguard.linter.devices.arguments import Arguments, parts
from devguard.linter.devices.arguments import Launch as Launch
from devguard.linter.devices.backends import CUDA, backends_of
from devguard.linter.devices.conditions import LIVE, Conditions
from devguard.linter.devices.flow import Flow
from devguard.linter.devices.launches import Launches, alternatives
from devguard.linter.devices.model import (
    CURRENT,
    HOST,
    THREAD,
    Ambient,
    Apart,
    Cause,
    Device,
    Devices,
    Launcher,
    Need,
    Of,
    is_given,
    is_met,
    is_own,
    tensors_of,
)
from devguard.linter.devices.placement import NOWHERE, Placement, Spots, devices_of
from devguard.linter.devices.state import Current, Situation, State, joined
from devguard.linter.devices.streams import Stream
from devguard.linter.semantic.evaluator import Budget, Evaluator, Reach
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import Frame, Written, constant, maker_of, name_of
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Index,
    Items,
    Name,
    Param,
    Term,
    bare,
    is_starred,
    last_name,
)

Hints = Mapping[tuple[int, int], Launcher]  # by unit and by the end of the call


class Analysis:
    def __init__(self, package: Package, setters: frozenset[str], hints: Hints | None = None):
        self.package, self.frameworks = package, package.frameworks
        self.budget = Budget()
        self.evaluator = Evaluator(package, self.budget)  # it keeps every arm of a choice
        self.finder = Launches(self.evaluator)
        self._setters, self._hints = setters, hints or {}
        self._launches: dict[Frame, list[Launch]] = {}
        self._arguments: dict[Launch, list[Spots]] = {}
        self._apart: dict[Frame, Apart] = {}

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.evaluator, self._setters, CUDA)

    def backends(self, frame: Frame) -> frozenset[str]:
        """The kinds of accelerator that the function serves: CUDA, unless its code says more."""
        return backends_of(frame, self.frameworks.backends)

    @cached_property
    def nearby(self) -> Placement:
        return Placement(Evaluator(self.package, self.budget, reach=Reach.LOCAL), self.flow.current)

    @cached_property
    def _passed(self) -> Arguments:
        return Arguments(self.finder, self.nearby)

    def launches(self, frame: Frame) -> list[Launch]:
        """Those that are written in the frame's own scope, forwarded ones too."""
        if frame not in self._launches:
            found = self._launches[frame] = []
            for call in frame.scope.calls:
                launcher = (
                    self._hints.get((frame.definition.unit, call.end)) if frame.is_general else None
                )
                if not launcher and self.finder.is_suspect(call, frame):
                    self.budget.renew() if frame.is_general else None
                    launcher = self.finder.launcher(call, frame)
                found += [Launch(call, frame, launcher)] if launcher else []
            if found and self.finder.is_device_code(frame):
                found.clear()
        return self._launches[frame]

    def state(self, launch: Launch) -> State:
        call, frame, launcher = launch
        if launcher.is_deferred:
            return (Situation(Current(Ambient(frame.definition.id._replace(name=THREAD)))),)
        state = self.flow.at(call, frame)
        if frame.is_general and not self.flow.is_still(frame):
            state = self._on_each_backend(call, frame) or state
        inner = [each for run in self._wrapper_runs(call, frame) for each in self.below(run, 3)]
        return joined(*(self.flow.at(*each[:2]) for each in inner)) if inner and state else state

    def _on_each_backend(self, call: Call, frame: Frame) -> State:
        """A guard for CUDA alone does nothing for a tensor on an XPU."""
        backends, states = self.backends(frame), list[State]()
        for backend in sorted(backends) if backends != {CUDA} else ():
            flow = Flow(self.evaluator, self._setters, backend)
            is_reached = all(
                flow.conditions.odds(t.term, frame)[t.truth] is LIVE for t in call.path
            )
            states += [flow.at(call, frame)] * is_reached
        return joined(*states)

    def _wrapper_runs(self, call: Call, frame: Frame) -> Iterator[Frame]:
        """A kernel's wrapper may hold the guard, in what its `[]` returns or in its `run`."""
        evaluator = self.evaluator
        for index in alternatives(call.func):
            for each in self.finder.wrappers(index, frame) if isinstance(index, Index) else ():
                runs = [
                    evaluator.enter(f, call, frame)
                    for f in evaluator.classes.attribute(each, "run")
                ]
                yield from evaluator.frames(call, frame) or filter(None, runs)

    def below(self, frame: Frame, depth: int) -> Iterator[Launch]:
        """The launches of this run, and of the calls that it makes on its own object."""
        yield from self.launches(frame)
        for call in frame.scope.calls if depth else ():
            if isinstance(call.func, Attr) and last_name(call.func.base) == _first_name(frame):
                for inner in self.evaluator.frames(call, frame):
                    yield from self.below(inner, depth - 1)

    def _placement(self, reach: Reach) -> Placement:
        choose = Conditions(self.package, self.budget, CUDA, {}).choose_places
        return Placement(Evaluator(self.package, self.budget, choose, reach), self.flow.current)

    @cached_property
    def in_file(self) -> Placement:
        return self._placement(Reach.FILE)

    @cached_property
    def _through_helpers(self) -> Placement:
        return self._placement(Reach.FUNCTIONS)

    def places(self, arguments: list[Written]) -> list[Spots]:
        """Other functions are read only if no tensor of the caller's settles the matter."""
        found = [self.nearby.tensor(*each) for each in arguments]
        if all(s.is_from_method or type(s.device) is not Of for each in found for s in each):
            found = list(map(self._or_made_by_method, found, arguments, strict=True))
        is_settled = any(
            each and all(s.is_sure and type(s.device) is Of for s in each) for each in found
        )

        def is_doubtful(spots: Spots) -> bool:
            is_made = [not is_given(each.device) for each in spots if each.device != HOST]
            is_mixed = any(is_made) and len(devices_of(spots)) > 1
            return is_mixed or not (is_settled or all(each.is_sure for each in spots))

        return [
            self._through_helpers.tensor(*each) if is_doubtful(spots) else spots
            for each, spots in zip(arguments, found, strict=True)
        ]

    def _or_made_by_method(self, spots: Spots, argument: Written) -> Spots:
        """`self.inputs()` is on the object's device, unless the method makes it afresh."""
        if not any(each.is_from_method for each in spots):
            return spots
        read = self.in_file.tensor(*argument)
        return read if is_own(devices_of(read)) else spots

    def whole(self, arguments: list[Written]) -> list[Devices]:
        """Where each argument is. The items of one collection share a device."""
        items = [[Written(t, each.frame) for t in parts([each.term])] for each in arguments]
        places = iter(self.places([item for each in items for item in each]))
        found = [[devices_of(next(places)) for _ in each] for each in items]
        given = [[d for d in each if d and all(type(one) is Of for one in d)] for each in found]
        return [
            frozenset().union(*(sure[:1] or every))
            for sure, every in zip(given, found, strict=True)
        ]

    def arguments(self, launch: Launch) -> list[Spots]:
        """Where each of the launch's arguments is. One that holds several counts as several."""
        if launch not in self._arguments:
            terms = self._passed.data(launch)
            found = self.places([Written(each, launch.frame) for each in terms])
            if any(not is_given(spot.device) for spots in found for spot in spots):
                scalars = {*self._passed.scalars(launch), self.stream_argument(launch)}
                found = [NOWHERE if t in scalars else s for t, s in zip(terms, found, strict=True)]
            self._arguments[launch] = [
                frozenset(s for s in each if s.device != CURRENT) for each in found
            ]
        return self._arguments[launch]

    def tensors(self, launch: Launch) -> frozenset[Devices]:
        found = self.arguments(launch)
        if not any(found) and not launch.launcher.is_on_grid and self._is_all_constant(launch):
            return frozenset([frozenset([HOST])])
        found = found if any(found) else self.places([*self._passed.supplied(launch)])
        return tensors_of([devices_of(each) - {CURRENT} for each in found])

    def _is_all_constant(self, launch: Launch) -> bool:
        """Any other number may be an address."""
        stream = self.stream_argument(launch)
        data = [term for term in self._passed.data(launch) if term is not stream]
        values = [self.evaluator.values(term, launch.frame) for term in data]
        return all(each and all(map(constant, each)) for each in values)

    def needs(self, launch: Launch) -> list[Need]:
        """One for each situation that the launch may run in, met or not."""
        tensors = self.tensors(launch)
        if self._switches_itself(launch):
            own: Device = Of(launch.frame.definition.id, "")
            return [Need(frozenset([frozenset([own])]), own, Cause("the kernel itself"))]
        currents = dict.fromkeys(each.current[:3] for each in self.state(launch))
        return [
            Need(
                frozenset([frozenset([device])]) if among - {HOST} in tensors else tensors,
                device,
                cause,
            )
            for device, cause, among in currents
        ]

    def _switches_itself(self, launch: Launch) -> bool:
        """It needs a tensor for that, or a stream of one device. A pointer has no device."""
        if not launch.launcher.switches:
            stream = None if launch.launcher.is_on_grid else self.stream_argument(launch)
            makers = map(maker_of, self.evaluator.values(stream, launch.frame) if stream else ())
            return {"bound-streams" in self.frameworks.roles(each) for each in makers} == {True}
        words, given = self.frameworks.words("pointers"), map(bare, self._passed.data(launch))
        pointers = [isinstance(each, Call) and last_name(each.func) in words for each in given]
        others = zip(pointers, self.arguments(launch), strict=True)
        has_tensor = any(spots for is_pointer, spots in others if not is_pointer)
        return has_tensor or not any(pointers)

    def is_met(self, need: Need, frame: Frame) -> bool:
        return is_met(need, self.apart(frame) if isinstance(need.current, Of) else frozenset())

    def called(self, call: Call, frame: Frame, *roles: str) -> list[str]:
        """The dotted names with these roles that it may call. Other calls are not resolved."""
        words, word = self.frameworks.words(*roles), last_name(call.func)
        module, names = frame.definition.module, list[str]()
        is_alias = type(call.func) is Name and any(word in module.aliases(each) for each in words)
        if word in words or is_alias:
            names += map(name_of, self.evaluator.values(call.func, frame))
        return [name for name in names if not self.frameworks.roles(name).isdisjoint(roles)]

    def starts_thread(self, site: Term | None, frame: Frame) -> bool:
        if not isinstance(site, Call):
            return False
        is_submitted = "pool-methods" in self.frameworks.roles(last_name(site.func))
        return is_submitted or bool(self.called(site, frame, "thread-starters"))

    def given(self, frame: Frame) -> Devices:
        """The device of the first parameter that is seen to be a tensor or a device, if one is."""
        scope, is_method = frame.scope, frame.definition.owner is not None
        for param in scope.params[
            is_method and not frame.definition.is_decorated("staticmethod") :
        ]:
            is_plain = param.name in evidence.parametrised(scope)
            if not is_plain and (evidence.is_tensor(param, scope) or self.is_device(param, frame)):
                return frozenset([Of(frame.definition.id, param.name)])
        return frozenset()

    def is_device(self, param: Param, frame: Frame, depth: int = 3) -> bool:
        """By its own function's use of it, or by that of the file's helpers."""
        if evidence.is_device(param, frame.scope):
            return True
        uses = evidence.direct_uses(param, frame.scope) if depth and not param.annotation else ()
        runs = (
            r for u, _ in uses if type(u) is Call for r in self.in_file.evaluator.frames(u, frame)
        )
        return any(
            self.is_device(inner, run, depth - 1)
            for run in runs
            for inner, given in run.arguments.items()
            if isinstance(given, Written) and bare(given.term) is param
        )

    def apart(self, frame: Frame) -> Apart:
        """A function's parameters share a device, unless it moves a tensor between two of them."""
        if frame not in self._apart:
            pairs = set[frozenset[Of]]()
            for call in frame.scope.calls:
                if (
                    isinstance(call.func, Attr)
                    and call.func.name in ("to", "cuda")
                    and call.arguments
                ):
                    ends = [
                        devices_of(self.nearby.tensor(t, frame)) for t in (call.func.base, call)
                    ]
                    roots = [[d for d in each if isinstance(d, Of)] for each in ends]
                    left = [a for a in roots[0] if a not in roots[1]]  # a cast leaves none
                    pairs |= {frozenset((a, b)) for a in left for b in roots[1]}
            self._apart[frame] = frozenset(pairs)
        return self._apart[frame]

    def helper_files(self, frame: Frame, depth: int = 3) -> frozenset[str]:
        """Where the contexts that the function enters are defined. Each might have been a guard."""
        entered = [each.context for each in frame.scope.withs]
        entered += [each.value for each in frame.scope.returns if depth < 3]
        calls = [t for each in entered for t in alternatives(each) if isinstance(t, Call)]
        runs = [run for call in calls for run in self.evaluator.frames(call, frame) if depth]
        found = frozenset(run.definition.module.path for run in runs)
        return found.union(*(self.helper_files(run, depth - 1) for run in runs))

    def stream_argument(self, launch: Launch) -> Term | None:
        """A negative position counts from the end, since sizes before it are often spread."""
        call, maker, func = launch.call, launch.launcher.maker, bare(launch.call.func)
        if named := call.keywords.get("stream") or call.keywords.get("hStream"):
            return named
        index = self.frameworks.look_up("stream-index", maker)
        if index and isinstance(func, Index) and isinstance(key := bare(func.key), Items):
            return next(iter(key.items[index:]), None)
        position = self.frameworks.look_up("stream-argument", maker)
        if position == "any":
            given = parts(call.arguments)
            return next((each for each in given if self._is_stream(each, launch.frame)), None)
        if position is None or not -len(call.arguments) <= position < len(call.args):
            return None
        passed = call.args[:position] if position >= 0 else call.arguments[position:]
        return None if any(map(is_starred, passed)) else call.arguments[position]

    def _is_stream(self, term: Term, frame: Frame) -> bool:
        if any(spot.made for spot in self.nearby.tensor(term, frame)):
            return False
        return any(each.read for each in self.flow.streams.of(term, frame))

    def streams(self, launch: Launch) -> list[Stream]:
        """The stream that the launch names, or else those that have been entered."""
        if named := self.stream_argument(launch):
            return list(self.flow.streams.of(named, launch.frame))
        return [each.current.stream for each in self.state(launch) if each.current.stream]


def _first_name(frame: Frame) -> str:
    home = frame if frame.definition.owner else frame.closure
    return home.scope.params[0].name if home and home.scope.params else "super"
