"""A Jupyter notebook as one Python text, and the ways back to its cells and to its bytes."""

import io
import json
import re
import tokenize
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from devguard.linter.errors import SourceError

_HEAD = '"""A notebook."""\n'  # so that no comment below is taken for a coding line
_CELL = "#<cell>\n"
_INDENTED_CELL = f"if True:  {_CELL}"  # IPython drops the indent
_BETWEEN_CELLS = re.compile(f"^(?:{_INDENTED_CELL}|{_CELL})", re.MULTILINE)
# IPython's own syntax is commented out behind these, and taking them away gives it back.
_COMMENTED = "#<magic>"
_STAND_IN = f"...  {_COMMENTED}"
_MAGIC = re.compile(
    r"[ \t]*(?:[\w.,()\[\] ]+=[ \t]*(?=[!%])|(?=[!%?/,;]|[\w.*\[\]]+\?\??\s*$))"
    r"|(?=(?:cat|cd|conda|cp|env|load_ext|ls|matplotlib|mkdir|mv|pip|rm|run|uv) +[\w./~$-])"
)
_CELL_MAGIC = re.compile(r"\s*(?=%%(\w+))")
_RUN_AS_PYTHON = ("capture", "debug", "ipytest", "prun", "python", "python3", "time", "timeit")
_SPACE = re.compile(r"[\s,:]*")


class Notebook:
    def __init__(self, data: bytes) -> None:
        try:
            self._text = data.decode()
            self._sources = dict(_python_cells(json.loads(data))) if data.strip() else {}
        except (ValueError, RecursionError) as error:
            raise SourceError(f"not a notebook: invalid JSON: {error}") from None
        except LookupError, TypeError, AttributeError:
            raise SourceError("not a notebook in format 4: it has no list of cells") from None
        parts = [_HEAD, *map(_as_python, self._sources.values())]
        self.python = "".join(parts).encode(errors="surrogatepass")
        self._ends = list(accumulate(len(lines_of(part)) for part in parts))

    def place(self, row: int) -> tuple[int, int]:
        """The cell, counted from 1 with those of every type, and the row in it."""
        index = max(bisect_right(self._ends, row - 1, hi=len(self._sources)) - 1, 0)
        return [*self._sources, 1][index], max(row - self._ends[index] - 1, 1)

    def changed(self, python: bytes) -> dict[int, tuple[str, str]]:
        """The old and the new source of each cell that differs in an edited `python`."""
        imports, *parts = _BETWEEN_CELLS.split(python.decode().removeprefix(_HEAD))
        if len(parts) != len(self._sources):
            raise SourceError("a guard would reach from one cell into the next")
        parts[:1] = [imports.lstrip("\n") + first for first in parts[:1]]
        new = (part[:-1].replace(_STAND_IN, "").replace(_COMMENTED, "") for part in parts)
        cells = zip(self._sources.items(), new, strict=True)
        found = {number: (old, now) for (number, old), now in cells if old != now}
        if any(_magic_of(old) != _magic_of(now) for old, now in found.values()):
            raise SourceError("an import would go above a cell magic")
        return found

    def edited(self, python: bytes) -> bytes:
        """The file with those cells replaced. Every other byte stays."""
        text = self._text
        cells = _items(text, _value(text, text.index("{"), "cells")[0])
        for number, (_, source) in reversed(self.changed(python).items()):
            start, end = _value(text, cells[number - 1][0], "source")
            text = text[:start] + _spelled_like(text[start:end], source) + text[end:]
        return text.encode()


def lines_of(text: str) -> list[str]:
    """`splitlines` would split on more than Python does."""
    return io.StringIO(text, newline="").readlines()


def _python_cells(notebook: Any) -> Iterator[tuple[int, str]]:
    about = notebook.get("metadata") or {}
    language = (about.get("kernelspec") or {}).get("language")
    language = language or (about.get("language_info") or {}).get("name") or "python"
    for number, cell in enumerate([*notebook["cells"]] if "python" in language.lower() else (), 1):
        if cell["cell_type"] == "code":
            source = "".join(cell["source"])
            if _magic_of(source) in (None, *_RUN_AS_PYTHON):
                yield number, source


def _magic_of(source: str) -> str | None:
    return found[1] if (found := _CELL_MAGIC.match(source)) else None


def _as_python(source: str) -> str:
    if found := _CELL_MAGIC.match(source):
        source = source[: found.end()] + _COMMENTED + source[found.end() :]
    lines = lines_of(source + "\n")
    first = next((line for line in lines if line.lstrip()[:1] not in "#"), "")
    head = _INDENTED_CELL if first.startswith((" ", "\t")) else _CELL
    return head + "".join(_without_magics(lines) if any(map(_MAGIC.match, lines)) else lines)


def _without_magics(lines: list[str]) -> list[str]:
    """A magic stands only where a statement may start, which takes a tokenizer to tell."""
    done, rest, at_start = list[str](), iter(lines), True

    def read() -> str:
        nonlocal at_start
        line = next(rest, "")
        if at_start and (found := _MAGIC.match(line)):
            line = line[: found.end()] + _STAND_IN + line[found.end() :]
            while line.rstrip("\r\n").endswith("\\") and (more := next(rest, "")):
                line += _COMMENTED + more
        at_start &= line.lstrip()[:1] in "#"
        done.append(line)
        return line.partition(_COMMENTED)[0] + "\n" * (_COMMENTED in line)

    with suppress(tokenize.TokenError, SyntaxError, ValueError):  # the parser will report it
        for token in tokenize.generate_tokens(read):
            at_start |= token.type == tokenize.NEWLINE
    return [*done, *rest]


def _items(text: str, opener: int) -> list[tuple[int, int]]:
    """Where each item of a JSON array is, or each key and value of an object."""
    found, end, decoder = [], opener + 1, json.JSONDecoder()
    while (space := _SPACE.match(text, end)) and text[space.end()] not in "]}":
        _, end = decoder.raw_decode(text, space.end())
        found.append((space.end(), end))
    return found


def _value(text: str, opener: int, key: str) -> tuple[int, int]:
    items = _items(text, opener)
    return {json.loads(text[a:b]): items[2 * n + 1] for n, (a, b) in enumerate(items[::2])}[key]


def _spelled_like(old: str, source: str) -> str:
    """A cell's source as JSON, with the old layout and escapes."""
    is_ascii = old.isascii()
    if old[0] == '"':
        return json.dumps(source, ensure_ascii=is_ascii)
    items = _items(old, 0)
    known = {json.loads(old[start:end]): old[start:end] for start, end in items}
    before, after = old[: items[0][0]], old[items[-1][1] :]
    between = old[items[0][1] : items[1][0]] if items[1:] else "," + before[1:]
    lines = (known.get(s) or json.dumps(s, ensure_ascii=is_ascii) for s in lines_of(source))
    return before + between.join(lines) + after
