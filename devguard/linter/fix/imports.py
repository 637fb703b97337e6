"""Decides where a new import goes: in isort's order, as far as the file keeps to it."""

import re
import sys

from devguard.analysis.module import Module
from devguard.analysis.syntax.outline import NO_CLASS, Unit


def import_position(module: Module, line: str, first_use: int) -> tuple[int, int]:
    """How many lines go above the import, and how many blank ones below it."""
    source, units = module.source, module.outline.units

    def last_row(unit: Unit) -> int:
        return source.row(unit.start + len(source.masked[unit.start : unit.end].rstrip()))

    def words(unit: Unit) -> list[str]:
        return source.masked[unit.start : unit.end].split()

    imports = [u for u in units[:first_use] if u.kind == "import" and u.owner == NO_CLASS]
    if not imports:
        has_docstring = re.match(r'\w{0,2}"', source.masked[units[0].start :])
        return last_row(units[0]) if has_docstring else source.row(units[0].start) - 1, 1
    keyword, origin = line.split()[:2]
    kin = [unit for unit in imports if _root(words(unit)[1]) == _root(origin)]
    if keyword == "import":
        kin = [unit for unit in imports if _root(words(unit)[1]) not in sys.stdlib_module_names]
    for unit in kin:
        if (keyword == "import" and words(unit)[0] == "from") or (
            words(unit)[0] == keyword and words(unit)[1:4] > line.split()[1:4]
        ):
            return source.row(unit.start) - 1, 0
    return last_row((kin or imports)[-1]), 0


def _root(dotted: str) -> str:
    return dotted.partition(".")[0]
