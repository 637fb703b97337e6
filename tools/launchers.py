"""Writes the pack that lists a library's unguarded functions, by running devguard on its source.

python tools/launchers.py PACKAGE_FOLDER RELEASE [SUBFOLDER ...]

For example, `python tools/launchers.py "$(python benchmarks/peers.py torchao==0.18.0)/torchao"
"torchao 0.18.0"`. Launches in the subfolders are left out: name those of backends that are off by
default. Each pack says what it was made from.
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

from devguard.linter.devices import evidence
from devguard.linter.devices.model import Ambient, Of
from devguard.linter.driver.config import Configs
from devguard.linter.driver.workspace import Workspace
from devguard.linter.findings import RULES_FOLDER, FunctionId

NOT_FOR_USERS = ("test", "bench", "example")


def unguarded(project, skipped: list[str]) -> set[FunctionId]:
    """The functions that launch on their arguments, and leave the device to their caller."""
    checked, ways, found = project.ask("checked", frozenset()), project.ways(), set()
    for path, hints in checked.hints.items():
        is_skipped = not {*skipped}.isdisjoint(path.split(os.sep))
        for launch in () if is_skipped else project.ask("summary", path, hints).pending:
            needs = launch.needs if launch.finding.code == "DG001" else ()
            for function, need in ways.above(launch.function, needs):
                is_callers = need.current == Ambient(function) and takes_them(
                    project, function, need
                )
                if is_callers and not ways.is_decorated(function, need):
                    found.add(function)
    return found


def takes_them(project, function, need) -> bool:
    """Whether the tensors are its arguments, and not just made on a device that it is told of."""
    scope = project.package.module(function.path).definitions(function.unit)[function.scope].scope
    roots = {d.root for t in need.tensors for d in t if isinstance(d, Of) and d.owner == function}
    params = [each for each in scope.params if each.name in roots]
    return any(
        evidence.is_tensor(each, scope) or not (each.annotation or evidence.is_device(each, scope))
        for each in params
    )


def names(folder: str, skipped: list[str]) -> list[str]:
    workspace = Workspace(Configs({}, isolated=True), None, lambda *_: None)
    (group,) = workspace.groups(workspace.named([folder]))
    project = workspace.open(group)
    package, open_units = (
        project.package,
        {each[:2] for each in unguarded(project, skipped) if each.scope == 1},
    )
    homes = defaultdict(dict)
    for module in map(package.module, project.records):
        dotted = package.dotted(module.path)
        if not any(part.startswith((*NOT_FOR_USERS, *skipped)) for part in dotted.split(".")):
            for index, unit in enumerate(module.units):
                if unit.kind == "def" and unit.owner < 0 and not unit.name.startswith("_"):
                    homes[unit.name][dotted] = (module.path, index) in open_units
    found = []
    for name, is_open in homes.items():
        # The short form also covers the other modules that hand the function on.
        short = [f"{os.path.basename(folder)}.*.{name}"]
        found += short if all(is_open.values()) else [f"{m}.{name}" for m in is_open if is_open[m]]
    return sorted(found)


def main(folder: str, release: str, *skipped: str) -> None:
    folder = os.path.abspath(folder)
    name, listed = os.path.basename(folder), names(folder, [*skipped])
    lines = [
        f"# Written by tools/launchers.py from {', without '.join((release, *skipped))}.",
        f'libraries = ["{name}"]',
        "",
        "# Public functions that reach a launch with no guard.",
        "launchers = [",
        *(f'    "{each}",' for each in listed),
        "]",
    ]
    Path(RULES_FOLDER, "libraries", f"{name}.toml").write_text("\n".join(lines) + "\n")
    print(f"{name}: {len(listed)} functions")


if __name__ == "__main__":
    sys.setrecursionlimit(20_000)
    main(*sys.argv[1:])
