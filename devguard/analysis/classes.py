"""Class hierarchies, and whether it is worth finding out what becomes of a class's instances."""

from devguard.analysis.contexts import Kind
from devguard.analysis.guards import Guards
from devguard.analysis.mentions import unit_definition, users
from devguard.analysis.resolver import Resolver
from devguard.analysis.values import Class, Definition

_NEAR = 4  # how many definitions away a guard may be


class Classes:
    def __init__(self, resolver: Resolver, guards: Guards) -> None:
        self._resolver = resolver
        self._guards = guards
        self._families: dict[Definition, list[Definition]] = {}
        self._near: dict[tuple[Definition, int], bool] = {}
        self._holds_guard: dict[Definition, bool] = {}

    def ancestors(self, definition: Definition) -> list[Definition]:
        return [v.definition for v in self._resolver.lineage(definition) if isinstance(v, Class)]

    def descends(self, definition: Definition, base: Definition) -> bool:
        return base in self.ancestors(definition)

    def family(self, definition: Definition) -> list[Definition]:
        """The class and all its subclasses."""
        if definition not in self._families:
            found = self._families[definition] = [definition]
            for user in users(self._resolver.package, definition.module, definition.name):
                nested = user.kind != "class" and user.module.contains(
                    user.unit, f"({definition.name})"
                )
                for each in Definition.all_in(user.module, user.unit) if nested else [user]:
                    if (
                        each.kind == "class"
                        and each not in found
                        and self.descends(each, definition)
                    ):
                        found += [sub for sub in self.family(each) if sub not in found]
        return self._families[definition]

    def relatives(self, definition: Definition) -> list[Definition]:
        """The classes whose `self` may be an instance of this one."""
        return self.family(definition) + self.ancestors(definition)[1:]

    def guard_is_near(self, definition: Definition, steps: int = _NEAR) -> bool:
        """Whether this code, or code that uses it, may hold a guard.

        If not, whatever it does with an instance is unguarded, and need not be parsed to know it.
        """
        module, owner = definition.module, definition.outlined.owner
        top = unit_definition(module, definition.unit if owner < 0 else owner)
        key = top, steps
        if key not in self._near:
            self._near[key] = self._may_hold_guard(top)
            if not self._near[key] and steps and top.kind != "top":
                found = users(self._resolver.package, module, top.name)
                self._near[key] = any(self.guard_is_near(user, steps - 1) for user in found)
        return self._near[key]

    def _may_hold_guard(self, top: Definition) -> bool:
        if top not in self._holds_guard:
            module = top.module
            members = [n for n, unit in enumerate(module.outline.units) if unit.owner == top.unit]
            self._holds_guard[top] = any(
                self._guards.may_switch(each)
                or module.contains(each.unit, "set_device")
                or (each.kind == "def" and self._guards.of_decorators(each).kind is Kind.GUARD)
                for each in (unit_definition(module, unit) for unit in members or [top.unit])
            )
        return self._holds_guard[top]
