"""Puts the analysis of one package together, and judges each launch."""

from dataclasses import dataclass
from functools import cached_property

from devguard.analysis.callers import Callers
from devguard.analysis.classes import Classes
from devguard.analysis.contexts import NO_EFFECT, Contexts, Effect, Kind
from devguard.analysis.devices import Devices, Place
from devguard.analysis.guards import Guards
from devguard.analysis.launches import Launch, Launches
from devguard.analysis.package import Package
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Call
from devguard.analysis.values import Definition
from devguard.analysis.ways import Way, Ways


@dataclass(frozen=True, eq=False)
class Verdict:
    launch: Launch
    name: str  # "guarded", "guarded-by-callers", "own-tensors", "unguarded" or "wrong-guard"
    effect: Effect = NO_EFFECT
    way: Way | None = None

    @property
    def is_finding(self) -> bool:
        return self.name in ("unguarded", "wrong-guard")


class Analysis:
    """What the checks and the fixer can ask about one package."""

    def __init__(self, package: Package, strict: bool, fix_guard: str) -> None:
        self.package = package
        self.packs = package.packs
        self.strict = strict
        self.fix_guard = fix_guard
        self.resolver = Resolver(package)
        self.devices = Devices(self.resolver)
        self.contexts = Contexts(self.resolver, self.devices)
        self.guards = Guards(self.resolver, self.contexts)
        self.classes = Classes(self.resolver, self.guards)
        self.callers = Callers(self.resolver, self.devices, self.guards, self.classes)
        self.finder = Launches(self.resolver)
        helpers = self.functions("switches")
        self.contexts.switching_helpers = {
            f.name for f in helpers if f.kind == "def" and not f.owner
        }

    def functions(self, seed: str) -> list[Definition]:
        """Every scope in the units that one kind of seed points at."""
        return [
            function
            for module in self.package.modules.values()
            if module.record.seeds
            for unit in getattr(module.record.seeds, seed)
            for function in Definition.all_in(module, unit)
        ]

    @cached_property
    def launches(self) -> list[Launch]:
        return self.finder.find()

    @cached_property
    def ways(self) -> Ways:
        # A guarded launch's function matters too, if it reads a stream or makes a tensor earlier.
        functions = [
            launch.function
            for launch in self.launches
            if not self.effect_at(launch.call, launch.function).decides
            or launch.stream
            or self.devices.makes_its_own(launch.function.frame)
        ]
        return Ways(self.callers, functions)

    def effect_at(self, call: Call, function: Definition) -> Effect:
        """All that the function itself has entered by this call."""
        return self.guards.of_call(call, function).inside(self.guards.of_decorators(function))

    def is_exposed(self, call: Call, function: Definition) -> bool:
        """Whether this call can run while the tensors' device is not current."""
        effect = self.effect_at(call, function)
        if effect.decides:
            return effect.kind is Kind.WRONG
        ways = self.ways if function in self.ways.edges else Ways(self.callers, [function])
        return self.strict or ways.to(function) is not None

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [self._judge(launch) for launch in self.launches]

    def _judge(self, launch: Launch) -> Verdict:
        effect, way = self.effect_at(launch.call, launch.function), None
        if effect.kind is Kind.GUARD:
            return Verdict(launch, "guarded", effect)
        if not effect.decides:
            way = self.ways.to(launch.function)
            if way is None and not self.strict:
                return Verdict(launch, "guarded-by-callers")
            effect = effect.inside(way.effect) if way else effect
        if not self.strict and self._has_own_tensors(launch, effect):
            return Verdict(launch, "own-tensors")
        return Verdict(
            launch, "unguarded" if effect.kind is Kind.NONE else "wrong-guard", effect, way
        )

    def _has_own_tensors(self, launch: Launch, effect: Effect) -> bool:
        """Whether every tensor was made on the device that the launch runs on."""
        frame = launch.function.frame
        if not self.devices.makes_its_own(frame):
            return False
        places = {origin.place for origin in self.devices.launched(launch.call, frame)} - {
            Place.HOST
        }
        allowed = {Place.CURRENT, Place.FIXED} if effect.kind is Kind.WRONG else {Place.CURRENT}
        return bool(places) and places <= allowed
