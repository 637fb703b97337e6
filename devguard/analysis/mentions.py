"""Finds the places in the package that may refer to a top-level name, through any imports."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.values import Definition


class Reach(NamedTuple):
    words: list[tuple[Module, str]]  # each file to search, and the word to search it for
    exported_by: Module | None


def reach(package: Package, module: Module, name: str) -> Reach:
    holders, words, exported_by = [(module, name)], {(module, name): None}, None
    for holder, word in holders:
        if word in holder.outline.exports:
            exported_by = exported_by or holder
        words.update(dict.fromkeys((user, word) for user in package.using(word)))
        for user, entry in package.imports_of(holder, word):
            words[user, entry.alias] = None
            if user.outline.units[entry.unit].kind == "def" or (user, entry.alias) in holders:
                continue
            holders.append((user, entry.alias))
            # An `__init__.py` that imports a private name and uses it is just another user.
            if user.is_init and not (entry.alias.startswith("_") and user.mentions(entry.alias)):
                exported_by = exported_by or user
    return Reach(list(words), exported_by)


def unit_definition(module: Module, unit: int) -> Definition:
    """The function or class of a unit, or else its top level."""
    return Definition.of(module, unit, int(module.outline.units[unit].kind in ("def", "class")))


def is_global(module: Module, name: str) -> bool:
    outline = module.outline
    return name in outline.imports or (NO_CLASS, name) in outline.binders or "*" in outline.imports


def users(package: Package, module: Module, name: str) -> Iterator[Definition]:
    """The units that mention the name, or a like-named thing."""
    for user, word in reach(package, module, name).words:
        for unit in dict.fromkeys(mention.unit for mention in user.mentions(word)):
            yield unit_definition(user, unit)
