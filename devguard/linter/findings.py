"""The rules, and what a run reports."""

import os
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# A wheel carries the folder inside the package; a checkout has it beside.
RULES_FOLDER = os.path.join(_PACKAGE, "rules")
if not os.path.isdir(RULES_FOLDER):
    RULES_FOLDER = os.path.join(os.path.dirname(_PACKAGE), "rules")


class Rule(NamedTuple):
    name: str
    summary: str
    page: str


def _rule(file_name: str) -> Rule:
    """A page starts with `# CODE: name`, and its first paragraph is the summary."""
    with open(os.path.join(RULES_FOLDER, "pages", file_name), encoding="utf-8") as file:
        title, summary, _ = (page := file.read()).split("\n\n", 2)
    return Rule(title.partition(": ")[2], summary.replace("\n", " "), page)


RULES = {
    name.removesuffix(".md"): _rule(name)
    for name in sorted(os.listdir(os.path.join(RULES_FOLDER, "pages")))
    if name.endswith(".md")
}


class Span(NamedTuple):
    """Rows and columns count from 1, columns in characters. The end is exclusive."""

    row: int
    column: int
    end_row: int
    end_column: int
    line: str
    cell: int = 0  # in a notebook, once it is reported; its rows then count from the cell's first


Place = tuple[str, int]  # a file and one of its units


class FunctionId(NamedTuple):
    """Holds only until the file changes."""

    path: str
    unit: int
    scope: int
    name: str  # qualified by its classes and functions


class Fix(NamedTuple):
    """That a guard will do. Where it goes is worked out only when the edits are wanted."""

    launch: int  # the end of its call in the unit
    made: int  # the end of the allocation, query or stream read that is reported, or 0
    backends: frozenset[str]  # the accelerators that the guard must switch
    takes_with: bool
    takes_decorator: bool  # not looked into if torch's own `with` will do


class Edit(NamedTuple):
    """Text to put in place of a range, which is counted as a `Span` is."""

    row: int
    column: int
    end_row: int
    end_column: int
    content: str
    cell: int = 0


class Step(NamedTuple):
    """One function on a way in, with the place where it makes the next call, or is let out."""

    name: str
    path: str
    row: int
    cell: int = 0


class WayIn(NamedTuple):
    why: str  # how code that cannot be read gets to the first function
    entry: Step
    calls: tuple[Step, ...]  # the first few and the last few, from the entry point down
    omitted: int
    last: str
    files: frozenset[str]  # of all its calls
    guarded: int = 0  # how many of the last function's direct callers are guarded
    unguarded: tuple[Step, ...] = ()  # and those that are not


class Finding(NamedTuple):
    code: str
    function: FunctionId
    span: Span
    message: str
    help: str
    subject: str  # the kernel, or what is stored or called; with the function, its baseline key
    notes: tuple[str, ...] = ()
    fix: Fix | None = None
    needs_two_gpus: bool = True  # it cannot go wrong where a process owns one GPU
    obstacle: str = ""  # why there is no fix
    way: WayIn | None = None
    entry_points: tuple[FunctionId, ...] = ()
    wants_guard: bool = False  # it would have a fix if the project had devguard's guard
    edits: tuple[Edit, ...] = ()  # those of its fix alone, if they were asked for

    @property
    def path(self) -> str:
        return self.function.path

    @property
    def order(self) -> tuple[str, int, int, str]:
        return self.path, self.span.row, self.span.column, self.code


class Listed(NamedTuple):
    """A row of `devguard list`."""

    path: str
    span: Span
    function: str
    kernel: str
    verdict: str
    reason: str
    guards: tuple[Step, ...] = ()  # the guarded calls of its function
    finding: Finding | None = None


class Problem(NamedTuple):
    """A file that could not be checked or fixed."""

    path: str
    cause: str
    row: int = 0
    is_fatal: bool = True  # else a fix was declined, and its finding stands
    cell: int = 0
