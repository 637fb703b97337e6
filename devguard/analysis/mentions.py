"""Finds the places in the package that may refer to a top-level name, through any imports."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.values import Definition

_FEW = 12


class Reach(NamedTuple):
    words: list[tuple[Module, str]]  # each file to search, and the word to search it for
    exported_by: Module | None


def reach(
    package: Package, module: Module, name: str, among: Container[Module] | None = None
) -> Reach:
    """With `among`, other files are left unread, unless they may export the name."""
    holders, words, exported_by = [(module, name)], {(module, name): None}, None
    for holder, word in holders:
        if word in holder.outline.exports:
            exported_by = exported_by or holder
        words.update(dict.fromkeys((user, word) for user in _through_module(package, holder, word)))
        for user, entry in package.imports_of(holder, word, among):
            words[user, entry.alias] = None
            if user.outline.units[entry.unit].kind == "def" or (user, entry.alias) in holders:
                continue
            holders.append((user, entry.alias))
            # An `__init__.py` that imports a private name and uses it is just another user.
            if user.is_init and not (entry.alias.startswith("_") and user.mentions(entry.alias)):
                exported_by = exported_by or user
    wanted = [each for each in words if among is None or each[0] in among or each[0] is module]
    return Reach(wanted, exported_by)


def _through_module(package: Package, holder: Module, word: str) -> list[Module]:
    """The files that may write `module.word`. For a common word, they must import the module."""
    found = package.with_word("attributes", word)
    if len(found) <= _FEW:
        return found
    parts = package.dotted(holder.path).split(".")
    importers = {user for part in parts[-2:] for user in package.with_word("imported", part)}
    return [user for user in found if user in importers]


def unit_definition(module: Module, unit: int) -> Definition:
    """The function or class of a unit, or else its top level."""
    return Definition.of(module, unit, int(module.outline.units[unit].kind in ("def", "class")))


def is_global(module: Module, name: str) -> bool:
    outline = module.outline
    return name in outline.imports or (NO_CLASS, name) in outline.binders or "*" in outline.imports


def users(package: Package, module: Module, name: str) -> Iterator[Definition]:
    """The units that mention the name, or a like-named thing."""
    for user, word in reach(package, module, name).words:
        for unit in user.units_mentioning(word):
            yield unit_definition(user, unit)
