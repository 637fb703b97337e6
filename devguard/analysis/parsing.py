"""Hands one unit at a time to libcst."""

from devguard.analysis.module import Module, remembered
from devguard.analysis.syntax import limits
from devguard.analysis.syntax.facts import Scope
from devguard.analysis.syntax.marks import Marked
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.syntax.references import Reference, references
from devguard.analysis.syntax.statements import read_unit
from devguard.analysis.syntax.validity import blank_kernels
from devguard.errors import SourceError


@remembered
def scopes_of(module: Module, index: int) -> list[Scope]:
    unit, source = module.outline.units[index], module.source
    try:
        text, masked = blank_kernels(source, unit, module.seeder.device_code)
        limits.check_unit(masked)
        return read_unit(Marked(source, text, masked, unit.start), unit.owner != NO_CLASS)
    except SourceError as error:
        row = source.row(unit.start) + max(error.row - 2, 0)
        return [Scope("top", error=(error.cause, row)), Scope("def", unit.name)]


@remembered
def references_in(module: Module, index: int, word: str) -> list[Reference]:
    return references(scopes_of(module, index), word, module.seeder.wrappers)
