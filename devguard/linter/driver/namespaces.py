"""Tells a package without `__init__.py` from a folder that just holds unrelated things."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from glob import escape, iglob
from itertools import islice

_FILES_SAMPLED = 200  # at each depth; the folder may be someone's whole home


class Namespaces:
    def __init__(self) -> None:
        self._is_imported = cache(lambda folder: any(_importers(folder, "*", _FILES_SAMPLED)))
        self.holds = cache(self._holds)

    def _holds(self, folder: str, child: str) -> bool:
        """Whether the folder is a package, and imports tie this subfolder, if any, to it."""
        if os.path.isfile(os.path.join(folder, os.path.basename(folder), "__init__.py")):
            return False  # it is named after the package in it, which is what gets imported
        if not (child and self._is_imported(folder)):
            return self._is_imported(folder)
        name = re.compile(rb"\b%s\b" % re.escape(os.fsencode(child)))
        return any(_importers(folder, escape(child))) or any(
            map(name.search, _importers(folder, "*"))
        )


def _importers(folder: str, within: str, limit: int | None = None) -> Iterator[bytes]:
    """The start of each file that imports the folder, by name or relatively."""
    name = re.escape(os.fsencode(os.path.basename(folder)))
    for depth in range(1 if within == "*" else 2, 4):
        imports = re.compile(rb"\n(?:from|import) +(?:%s\b|\.{%d}[\w ])" % (name, depth))
        pattern = os.path.join(escape(folder), *[within, "*"][: depth - 1], "*.py")
        yield from filter(imports.search, map(_head, islice(iglob(pattern), limit)))


def _head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return b"\n" + file.read(8192).removeprefix(codecs.BOM_UTF8)
    return b""
