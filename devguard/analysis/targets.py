"""Tells which values run one particular function when called, and which only lead to it."""

from functools import cached_property

from devguard.analysis.resolver import Resolver
from devguard.analysis.values import Class, Definition, Function, Instance, Outside, Value


class Target:
    def __init__(self, function: Definition, resolver: Resolver) -> None:
        name, owner = function.name, function.owner
        self.function = function
        self._resolver = resolver
        self._ancestors = resolver.ancestors(owner) if owner else []
        self.is_autograd = owner is not None and resolver.inherits(owner, "autograd-functions")
        self.is_backward = self.is_autograd and name == "backward"
        self.runs_with_instance = (
            bool(owner) and name in ("__call__", "forward") and not self.is_autograd
        )
        is_special = name.startswith("__") and name.endswith("__")
        self.is_public = (is_special or not name.startswith("_")) and not self.is_backward
        # It is called without its name being written.
        self.is_implicit = is_special or name == "forward"
        # `anything.name(...)` can only mean this function.
        self.is_unique = (
            "_" in name.strip("_") and len(resolver.package.with_word("defined", name)) == 1
        )

    @cached_property
    def _is_alone_in_file(self) -> bool:
        source, name = self.function.module.source, self.function.name
        defined = sum(source.masked.endswith("def ", 0, at) for at in source.occurrences(name))
        return bool(self.function.owner) and not self.is_implicit and defined == 1

    def is_held_by(self, value: Value) -> bool:
        """Whether the value is a class that has the method, or an instance of one."""
        if not isinstance(value, Class | Instance):
            return False
        return self.function.owner in self._resolver.ancestors(value.definition)

    def is_run_by(self, values: list[Value], name: str, holder: Definition, on_self: bool) -> bool:
        """`values` are what `a.name`, written in `holder`, may be."""
        function = self.function
        for value in values:
            if isinstance(value, Function) and value.definition is function:
                return True
            if isinstance(value, Instance) and self.runs_with_instance and self.is_held_by(value):
                return True
            if isinstance(value, Class) and function.name == "__init__" and self.is_held_by(value):
                return True
        if name != function.name:
            return False
        if on_self and holder.owner and function.owner:  # a base class calls its override
            return holder.owner in self._ancestors or (self.is_unique and not values)
        is_alone = self.is_unique or (holder.module is function.module and self._is_alone_in_file)
        return is_alone and all(isinstance(v, Outside) and v.name[0] == "?" for v in values)
