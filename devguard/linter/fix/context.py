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
_WITH_CONTEXTS = frozenset(("xpu",))  # the others are in `torch` only once a plug-in is imported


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

    def can_apply(self, path: str, fix: Fix) -> bool:
        """A warm run parses nothing, so the plain cases are settled without the package."""
        if not self.fix_guard:
            is_above = any(path.startswith(os.path.dirname(c) + os.sep) for c in self.copies)
            if is_inline(fix) or is_above or self.lists_devguard:
                return True
            helpers = [each for each in self.helpers if fix.takes_with or each.argument is None]
            if not (helpers or self.copies or self.importers):
                return False
        return self.choice.best(self.open_package().module(path), fix) is not None


def is_inline(fix: Fix) -> bool:
    """Whether torch's own guard will do. One expression serves CUDA and one other backend."""
    others = fix.backends - {"cuda"}
    return fix.takes_with and len(others) < 2 and others <= _WITH_CONTEXTS
