"""What the analysis leaves behind: plain facts about each file and function, but no verdicts.

They pass between processes and into the cache. Verdicts are drawn from them afresh on every run.
"""

from enum import Enum
from typing import NamedTuple

from devguard.analysis.syntax.source import Span
from devguard.findings import Finding, Fix, FunctionId


class Kind(Enum):
    NONE = "enters no device context"
    IDLE = "looks like a guard, but switches nothing"  # so a guard further out still holds
    WRONG = "selects a fixed device"  # which undoes any guard further out
    GUARD = "selects the tensors' device"


class Helper(NamedTuple):
    """A guard of the project's own, which a fix could use too."""

    path: str
    name: str
    argument: str  # what it is given of the tensor, such as ".device"


class Effect(NamedTuple):
    """What some code does to the current device."""

    kind: Kind = Kind.NONE
    why: str = ""
    written: str = ""  # how the user's code spells it
    helper: Helper | None = None
    subjects: frozenset[str] = frozenset()  # the names that a guard is built from

    @property
    def decides(self) -> bool:
        return self.kind is Kind.GUARD or self.kind is Kind.WRONG

    def inside(self, outer: "Effect") -> "Effect":
        """The effect of this one, entered within `outer`."""
        return outer if not self.decides and (outer.decides or not self.why) else self


NO_EFFECT = Effect()
UNPARSED = "is named by code that cannot be parsed"
BY_ENGINE = Effect(Kind.GUARD, written="the autograd engine")


class Edge(NamedTuple):
    """A call from `caller`. With no caller, `entry` says how unknown code gets in."""

    path: str
    row: int = 0
    caller: FunctionId | None = None
    effect: Effect = NO_EFFECT
    entry: str = ""
    # The caller was not parsed and may do more than call it, or later callers were not looked for.
    is_rough: bool = False


class Node(NamedTuple):
    """The ways into one function."""

    decorators: Effect
    edges: tuple[Edge, ...]
    helper_files: frozenset[str]  # where its would-be guards are defined

    @property
    def unguarded_callers(self) -> list[FunctionId]:
        return [edge.caller for edge in self.edges if edge.caller and not edge.effect.decides]

    @property
    def is_entry(self) -> bool:
        if not self.edges:
            return self.decorators.kind is not Kind.GUARD
        return any(edge.entry and edge.effect.kind is not Kind.GUARD for edge in self.edges)


class LaunchSummary(NamedTuple):
    function: FunctionId
    span: Span
    kernel: str
    effect: Effect  # of all that its own function has entered
    own_tensors: str  # "current" or "fixed", if its function made every tensor that way
    fix: Fix | None
    obstacle: str  # why there is no fix
    helper_files: frozenset[str]


class FileSummary(NamedTuple):
    launches: list[LaunchSummary]
    findings: list[Finding]  # of the rules other than DG001, DG002 and DG008
    comments: list[tuple[Span, str]]
    error: tuple[str, int] | None

    @property
    def open_functions(self) -> list[FunctionId]:
        """Those whose callers decide something."""
        launching = [each.function for each in self.launches if not each.effect.decides]
        return launching + [each.unless_guarded for each in self.findings if each.unless_guarded]


class Carriers(NamedTuple):
    """Where something whose call is a launch is handed on to, across the package."""

    units: frozenset[tuple[str, int]]  # each with the path of its file
    words: frozenset[str]  # the names that hold one
    decorators: frozenset[str]  # the project's own wrappers of a kernel builder


NO_CARRIERS = Carriers(frozenset(), frozenset(), frozenset())
