"""Puts the parts of the analysis of one package together."""

from devguard.analysis.callers import Callers
from devguard.analysis.classes import Classes
from devguard.analysis.contexts import Contexts
from devguard.analysis.devices import Devices
from devguard.analysis.guards import Guards
from devguard.analysis.launches import Launch, Launches
from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Call
from devguard.analysis.tracking import tracked
from devguard.analysis.values import Definition
from devguard.summary import Carriers, Effect


class Analysis:
    """What the checks and the fixer can ask."""

    def __init__(self, package: Package, fix_guard: str) -> None:
        self.package = package
        self.packs = package.packs
        self.fix_guard = fix_guard
        self.resolver = Resolver(package)
        self.devices = Devices(self.resolver)
        self.contexts = Contexts(self.resolver, self.devices)
        self.guards = Guards(self.resolver, self.contexts)
        self.classes = Classes(self.resolver, self.guards)
        self.callers = Callers(self.resolver, self.devices, self.guards, self.classes)
        self.finder = Launches(self.resolver)

    def functions(self, module: Module, seed: str) -> list[Definition]:
        """Every scope in the units that one kind of seed points at."""
        units = getattr(module.seeds, seed)
        return [function for unit in units for function in Definition.all_in(module, unit)]

    def launches(self, module: Module) -> list[Launch]:
        return self._launches(module, self.finder.carriers)

    @tracked([])
    def _launches(self, module: Module, _: Carriers) -> list[Launch]:
        return self.finder.find(module)

    def effect_at(self, call: Call, function: Definition) -> Effect:
        """All that the function itself has entered by this call."""
        return self.guards.of_call(call, function).inside(self.guards.of_decorators(function))
