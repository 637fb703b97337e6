"""Keeps kernel bodies away from the parsers, and checks the syntax of all the rest."""

import re
import symtable
import warnings

from devguard.analysis.syntax import limits
from devguard.analysis.syntax.outline import Outline, Unit
from devguard.analysis.syntax.source import Source
from devguard.errors import SourceError

_DECORATOR = re.compile(r"\n([ \t]+)@[\w.]*?(\w+)[ \t]*[\n(]")


def blank_kernels(source: Source, unit: Unit, device_code: frozenset[str]) -> tuple[str, str]:
    """The unit's text and its mask, with a `0` for the body of each kernel nested in it."""
    text, masked, done = "", "", unit.start
    for found in _DECORATOR.finditer(source.masked, unit.header, unit.end):
        if found.start() >= done and found[2] in device_code:
            start, end = _body(source, found.end(1), found[1], unit.end)
            blank = "0" + re.sub(r"[^\n]", " ", source.text[start + 1 : end])
            text += source.text[done:start] + blank
            masked += source.masked[done:start] + blank
            done = max(end, start + 1)
    return text + source.text[done : unit.end], masked + source.masked[done : unit.end]


def _body(source: Source, decorator: int, indent: str, limit: int) -> tuple[int, int]:
    marks = re.compile(rf":\s*(?=\S)|\n(?![ \t]{{{len(indent) + 1}}})(?=[ \t]*\S)")
    start, depth, checked = 0, 0, decorator
    for mark in marks.finditer(source.masked, decorator, limit):
        depth, checked = depth + source.depth(checked, mark.start()), mark.start()
        if not depth and not start and mark[0][0] == ":":
            start = mark.end()
        elif not depth and start and mark[0][0] == "\n":
            return start, mark.start()
    return start or limit, limit


def check_syntax(source: Source, outline: Outline) -> None:
    """Python's own parser is quick. Where it objects, the code may just be newer: ask libcst."""
    if _python_accepts(source.text):
        return
    from devguard.analysis.syntax.statements import parse

    for unit in outline.units:
        text = source.text[unit.start : unit.end]
        if unit.owner < 0 and not _python_accepts(text):
            try:
                limits.check_unit(source.masked[unit.start : unit.end])
                parse(text + "\n")
            except SourceError as error:
                row = source.row(unit.start) + max(error.row - 1, 0)
                raise SourceError(error.cause, row) from None


def _python_accepts(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(text, "", "exec")  # a parse that builds no Python objects
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
