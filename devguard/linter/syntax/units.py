"""Hands one unit at a time to libcst, and checks the syntax of the rest."""

import re
import symtable
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache

from devguard.linter.errors import SourceError
from devguard.linter.syntax import limits
from devguard.linter.syntax.outline import NO_CLASS, Unit
from devguard.linter.syntax.source import Source
from devguard.linter.syntax.terms import Scope

IsDeviceCode = Callable[[str], bool]  # of a decorator's dotted name
_DECORATOR = re.compile(r"@[ \t]*([\w.]+)[ \t]*(?=[\n(])")


def decorators(source: Source, unit: Unit) -> list[str]:
    return _DECORATOR.findall(source.masked, unit.start, unit.header)


def read_unit(source: Source, unit: Unit, is_device_code: IsDeviceCode) -> list[Scope]:
    text, masked = _for_parser(source, unit, is_device_code)
    try:
        limits.check_unit(masked)
        return _read(text, unit.owner != NO_CLASS)
    except SourceError as error:
        raise _located(source, unit) or SourceError(error.cause, source.row(unit.start)) from None


@lru_cache(2048)  # the same imports stand in most files of a package
def _read(text: str, is_indented: bool) -> list[Scope]:
    from devguard.linter.syntax.statements import read_scopes

    return read_scopes(text, is_indented)


def _lines(source: Source, unit: Unit) -> Iterator[tuple[int, int]]:
    """Where each logical line starts, and where its code ends."""
    depth, start, at = 0, unit.start, unit.start
    for line in source.parens[unit.start : unit.end].split("\n"):
        depth += line.count("(") - line.count(")")
        if not depth:
            if code := len(line.rstrip()):
                yield start, at + code
            start = at + len(line) + 1
        at += len(line) + 1


def _for_parser(source: Source, unit: Unit, is_device_code: IsDeviceCode) -> tuple[str, str]:
    """The unit and its mask, with every token at its offset and less for libcst to build.

    Comments, blank lines and line breaks in brackets become spaces. So do a kernel's parameters
    and body, and the arguments of its decorators.
    """
    lines, masks, done = list[str](), list[str](), unit.start
    decorators, in_kernel, indent = list[int](), False, 0
    for start, end in _lines(source, unit):
        mask = source.masked[start:end]
        code = mask.lstrip()
        if in_kernel and len(mask) - len(code) > indent:
            continue
        line, in_kernel = source.text[start:end], False
        if "\n" in line:
            line = _unbroken(line, mask)
        if lines:
            lines[-1] += " " * (start - done - 1)
        lines.append(line)
        masks.append(mask)
        done = end
        if code[0] == "@":
            decorators.append(len(lines) - 1)
        elif decorators:
            heads = [found[1] for n in decorators if (found := _DECORATOR.search(masks[n] + "\n"))]
            if "(" in mask and code.startswith("def") and any(map(is_device_code, heads)):
                in_kernel, indent = True, len(mask) - len(code)
                for number in decorators:
                    lines[number] = masks[number] = _without_arguments(masks[number], lines[number])
                lines[-1] = masks[-1] = (mask[: mask.index("(")] + "():0").ljust(len(mask))
                done += len(lines[-1]) - len(mask)
            decorators = []
    ending = " pass\n" if unit.kind == "class" and masks[-1].endswith(":") else "\n"
    return "\n".join(lines) + ending, "\n".join(masks)


def _unbroken(line: str, mask: str) -> str:
    pieces, at = [], 0
    for piece in mask.split("\n"):
        pieces.append(line[at : at + len(piece.rstrip())].ljust(len(piece)))
        at += len(piece) + 1
    return " ".join(pieces)


def _without_arguments(mask: str, line: str) -> str:
    head, opener, _ = mask.partition("(")
    return (head + "()" * len(opener)).ljust(len(line))


def check_syntax(source: Source, units: list[Unit]) -> None:
    """Python's own parser is quick. Where it objects, the code may just be newer: ask libcst."""
    if not _python_accepts(source.text):
        for unit in units:
            if error := _located(source, unit):
                raise error


def _located(source: Source, unit: Unit) -> SourceError | None:
    from devguard.linter.syntax.statements import parse

    head = "if 1:\n" * (unit.owner != NO_CLASS)
    text, masked = source.text[unit.start : unit.end], source.masked[unit.start : unit.end]
    text = head + text + "\n" + " pass\n" * (unit.kind == "class" and masked.rstrip()[-1] == ":")
    try:
        limits.check_unit(masked)
        if not _python_accepts(text):
            parse(text)
    except SourceError as error:
        row = source.row(unit.start) + max(error.row - 1 - bool(head), 0)
        return SourceError(error.cause, min(row, source.row(unit.start + len(masked.rstrip()))))
    return None


@lru_cache(1)  # the server asks before the analysis does
def _python_accepts(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(text, "", "exec")  # a parse that builds no Python objects
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    return True
