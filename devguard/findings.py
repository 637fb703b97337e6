"""The rules, and what a run reports."""

from typing import NamedTuple

from devguard.analysis.syntax.source import Span


class Rule(NamedTuple):
    name: str
    summary: str


RULES = {
    "DG001": Rule("unguarded-launch", "A kernel is launched with no device guard."),
    "DG002": Rule("wrong-device-guard", "The context round a launch does not select its device."),
    "DG003": Rule("device-not-restored", "The current device or stream is left changed."),
    "DG004": Rule("tensor-on-wrong-device", "A tensor is made away from those it is used with."),
    "DG005": Rule("wrong-stream", "A kernel is launched on a stream that is not the caller's."),
    "DG006": Rule("stale-stream", "The current stream is read once and used later."),
    "DG007": Rule("device-bound-cache", "A cache of device-bound values ignores the device."),
    "DG008": Rule("unused-suppression", "A suppression comment silences nothing."),
}


class Fix(NamedTuple):
    action: str  # "guard" the statement, or "move" the tensor that the call makes
    tensors: tuple[str, ...]  # any of these will do; the first is best


class FunctionId(NamedTuple):
    """Holds only until the file changes."""

    path: str
    unit: int
    scope: int
    name: str  # qualified by its classes and functions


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
    unless_guarded: FunctionId | None = None  # it is void if every way into this is guarded
    entry_points: tuple[str, ...] = ()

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


class Problem(NamedTuple):
    """A file that could not be checked or fixed."""

    path: str
    cause: str
    row: int = 0
    is_fatal: bool = True  # else a fix was declined, and its finding stands
