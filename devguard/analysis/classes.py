"""Class hierarchies, and whether it is worth finding out what becomes of a class's instances."""

from collections.abc import Iterator

from devguard.analysis.guards import Guards
from devguard.analysis.mentions import unit_definition, users
from devguard.analysis.module import Module
from devguard.analysis.resolver import Resolver
from devguard.analysis.tracking import tracked
from devguard.analysis.values import Definition
from devguard.summary import Kind

_NEAR = 3  # how many definitions away a guard may be
_LARGE_PACKAGE = 1_000  # files; there, only one
_MANY_FILES = 8


class Classes:
    def __init__(self, resolver: Resolver, guards: Guards) -> None:
        self._resolver = resolver
        self._guards = guards

    @tracked([])
    def family(self, definition: Definition) -> list[Definition]:
        """The class and all its subclasses."""
        found = {definition: None}
        for module in self._resolver.package.with_word("bases", definition.name):
            for each in self._classes_in(module, definition.name):
                if each not in found and definition in self._resolver.ancestors(each):
                    found |= dict.fromkeys(self.family(each))
        return list(found)

    def _classes_in(self, module: Module, base: str) -> Iterator[Definition]:
        """The classes of a file that may name this base."""
        for word in (base, *(entry.alias for entry in module.imports_named(base))):
            for unit in module.units_mentioning(word):
                if module.outline.units[unit].kind == "class":
                    yield unit_definition(module, unit)
                elif module.contains(unit, "class ") and module.contains(
                    unit, f"({word})", f"({word},"
                ):
                    yield from (
                        each for each in Definition.all_in(module, unit) if each.kind == "class"
                    )

    def is_everywhere(self, definition: Definition) -> bool:
        """Then one of its uses is all but sure to be unguarded, and they are not looked into."""
        return len(self._resolver.package.with_word("imported", definition.name)) > _MANY_FILES

    def relatives(self, definition: Definition) -> list[Definition]:
        """The classes whose `self` may be an instance of this one."""
        return self.family(definition) + self._resolver.ancestors(definition)[1:]

    def guard_is_near(self, definition: Definition, steps: int | None = None) -> bool:
        """Whether this code, or code that uses it, may hold a guard.

        If not, whatever it does with an instance is unguarded, and need not be parsed to know it.
        """
        owner = definition.outlined.owner
        if steps is None:
            steps = _NEAR if len(self._resolver.package.modules) < _LARGE_PACKAGE else 1
        return self._is_near(
            unit_definition(definition.module, definition.unit if owner < 0 else owner), steps
        )

    @tracked(False)
    def _is_near(self, top: Definition, steps: int) -> bool:
        package = self._resolver.package
        if self._may_hold_guard(top):
            return True
        if not steps or top.kind == "top" or self.is_everywhere(top):
            return False
        return any(
            self.guard_is_near(user, steps - 1) for user in users(package, top.module, top.name)
        )

    @tracked(False)
    def _may_hold_guard(self, top: Definition) -> bool:
        module = top.module
        if module.contains(top.unit, "set_device"):
            return True
        members = [n for n, unit in enumerate(module.outline.units) if unit.owner == top.unit]
        return any(
            (module.contains(each.unit, "with") and self._guards.helpers.may_switch(each))
            or self._guards.of_decorators(each).kind is Kind.GUARD
            for each in (unit_definition(module, unit) for unit in members or [top.unit])
        )
