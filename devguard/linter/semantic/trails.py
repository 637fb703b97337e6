"""The records with which a value is followed to its uses."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.linter.semantic.references import Outlet
from devguard.linter.semantic.values import (
    Frame,
    Instance,
)
from devguard.linter.syntax.terms import (
    Call,
    Op,
    Term,
    With,
)

CALL, RUN = "()", "run"  # steps of a route. A generator or a coroutine is called, and then run.
ON_CALL = ("__call__", "forward")  # the methods that calling an object runs


class Use(NamedTuple):
    """`kind` is "call", "guard" for a guarding decorator, "backward", or "entry" with a reason."""

    kind: str
    frame: Frame
    site: Call | With | Op | None = None
    why: str = ""
    term: Term | None = None  # what stands for the value there
    is_held: bool = False  # it went through a container, so this may be a use of something else


class Trail(NamedTuple):
    """How to get from the value in hand to a run of the function that is being followed."""

    route: tuple[str, ...]  # attributes, `CALL` and `RUN`
    is_class: bool = False  # calling it gives an instance, on which the route goes on
    is_held: bool = False
    instance: Instance | None = None  # for a method: the one instance that matters
    is_hidden: bool = False  # code that cannot be read does not call it

    def then(self, *steps: str) -> Trail:
        return Trail((*steps, *self.route), False, self.is_held, None, self.is_hidden)

    def onward(self) -> Trail:
        return Trail(self.route[1:], False, self.is_held, None, self.is_hidden)

    @property
    def is_indirect(self) -> bool:
        return self.is_held or self.route[0] not in (CALL, RUN)

    @property
    def is_private(self) -> bool:
        first = self.route[0]
        return self.is_hidden or (first.startswith("_") and not first.endswith("__"))


Found = Iterator[Use | Outlet]


def entry(frame: Frame, call: Call | None, why: str) -> Use:
    return Use("entry", frame, call, why)


def calls_among(found: Found) -> Iterator[Use]:
    return (use for use in found if isinstance(use, Use) and use.kind == "call")
