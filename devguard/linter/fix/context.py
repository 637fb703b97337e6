"""What a project offers a fix. Deciding which findings are fixable seldom needs more than this."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from devguard.linter.devices.model import Helper, Launcher
from devguard.linter.findings import Fix

if TYPE_CHECKING:
    from devguard.linter.fix.guard_choice import GuardChoice
    from devguard.linter.semantic.package import Package

FIX_GUARD = re.compile(r"(@?)((?:[^\W\d]\w*\.)+\w+)(?:\(tensor((?:\.\w+)*)\))?")
_OURS = re.compile(r"triton[-_.]devguard(?![-\w.])", re.IGNORECASE)
INLINE = frozenset(("cuda", "xpu"))  # the others are in `torch` only once a plug-in is imported


@dataclass
class FixContext:
    open_package: Callable[[], Package]
    setters: frozenset[str]
    fix_guard: str
    dependencies: list[str]
    helpers: list[Helper]  # one for each launch that is under a guard of the project's own
    copies: list[str]  # the files that may be what `devguard vendor` wrote
    importers: list[str]  # the files that may import devguard's guard
    hints: Mapping[str, Iterable[tuple[int, int, Launcher]]]  # launches that other files show

    @property
    def lists_devguard(self) -> bool:
        return any(map(_OURS.match, self.dependencies))

    @cached_property
    def choice(self) -> GuardChoice:
        from devguard.linter.fix.guard_choice import GuardChoice

        return GuardChoice(self)

    def has_ours(self, path: str) -> bool:
        """Whether it is plain that the file can import devguard's guard."""
        is_below = any(path.startswith(os.path.dirname(each) + os.sep) for each in self.copies)
        return is_below or self.lists_devguard

    def can_apply(self, path: str, fix: Fix) -> bool:
        """A warm run parses nothing, so the plain cases are settled without the package."""
        if not self.fix_guard:
            if (fix.takes_with and fix.backends <= INLINE) or self.has_ours(path):
                return True
            helpers = [each for each in self.helpers if fix.takes_with or each.argument is None]
            if not (helpers or self.copies or self.importers):
                return False
        module = self.open_package().module(path)
        kinds = [True] * fix.takes_decorator + [False] * fix.takes_with
        return any(self.choice.best(module, fix.backends, each) for each in kinds)
