"""One file for each rule, with its `TRIGGERS` and its `check`. Adding a file adds the rule."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


@cache
def all_checks() -> list[ModuleType]:
    modules = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__)]
    return [module for module in modules if hasattr(module, "TRIGGERS")]
