"""Gives the fixer what it needs to know of a project, and its findings a file at a time."""

import os
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from devguard.linter.driver.config import read_toml
from devguard.linter.driver.discovery import ancestors, project_file
from devguard.linter.driver.parallel import share
from devguard.linter.driver.project import Project
from devguard.linter.driver.records import Checked
from devguard.linter.findings import Finding
from devguard.linter.fix.context import FixContext

if TYPE_CHECKING:
    from devguard.linter.fix.changes import Change

_GUARD_NAMES = ("guarded", "device_context")


def context_of(project: Project, top: str, guard: str, checked: Checked) -> FixContext:
    records, file = project.records, project_file(top)
    needs = read_toml(file).get("project", {}).get("dependencies", []) if file else []
    return FixContext(
        lambda: project.package,
        project.setters,
        guard,
        [*map(str, needs)],
        [helper for each in checked.verdicts.values() for helper in each.helpers],
        [path for path, record in records.items() if record.is_guard_copy],
        [p for p, r in records.items() if any(name in r.imported for name in _GUARD_NAMES)],
        checked.hints,
    )


def changes_of(
    context: FixContext, top: str, findings: list[Finding], with_each: bool
) -> list[Change]:
    by_path: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.fix:
            by_path[finding.path].append(finding)
    if not by_path:
        return []
    from devguard.linter.fix.callers import Callers
    from devguard.linter.fix.changes import FileEditor
    from devguard.linter.fix.style import style_of

    style = style_of(*style_settings(top))
    callers = Callers(context.choice.analysis)

    def change(path: str) -> Change:
        return FileEditor(path, context, callers, style).change(by_path[path], with_each)

    return [each for _, each in share(list(by_path), change)]


def style_settings(folder: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `tool` table of the nearest pyproject.toml, and ruff's nearest settings."""
    file = project_file(folder)
    tools = read_toml(file).get("tool", {}) if file else {}
    for each in ancestors(folder):
        for path in (os.path.join(each, name) for name in (".ruff.toml", "ruff.toml")):
            if os.path.isfile(path):
                return tools, read_toml(path)
        if file and each == os.path.dirname(file) and "ruff" in tools:
            return tools, tools["ruff"]
    return tools, {}
