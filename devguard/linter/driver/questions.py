"""What can be asked about a package. Each answer is cached, with the inputs that it came from."""

from collections import defaultdict
from typing import TYPE_CHECKING

from devguard.linter.devices import edges as into
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import Edge
from devguard.linter.devices.setters import ENTERING, SETTING, built_in, setters_in
from devguard.linter.driver.judge import judge
from devguard.linter.driver.records import Checked, Hints, Summary, Verdicts
from devguard.linter.driver.summarise import Summariser
from devguard.linter.findings import FunctionId, Place
from devguard.linter.semantic.below import overrides, units_below
from devguard.linter.semantic.memo import Search, touch
from devguard.linter.semantic.references import paths_using
from devguard.linter.semantic.values import open_frame
from devguard.linter.syntax import search

if TYPE_CHECKING:
    from devguard.linter.driver.project import Project

_NO_HINTS: Hints = frozenset()


def setters(project: Project) -> tuple[dict[str, frozenset[str]], frozenset[str]]:
    """The project's own setters that each file has, and all that the flow pass looks at."""
    package, own = project.package, defaultdict[str, set[str]](set)
    level = defaultdict[str, set[str]](set)
    for word in (*package.frameworks.words(*SETTING), *ENTERING):
        for path in package.paths_naming(word):
            level[path].add(word)
    while level:
        asks = [("own_setters", path, frozenset(words)) for path, words in sorted(level.items())]
        project.on_all_cores([q for q in asks if not project.knows(*q)], lambda q: project.ask(*q))
        level.clear()
        for question in asks:
            found, passed_on = project.ask(*question)
            own[question[1]] |= found
            for word in passed_on:
                for path in paths_using(package, package.module(question[1]), word):
                    level[path] |= {word} - own[path]
                    own[path].add(word)
        level = defaultdict(set, {path: words for path, words in level.items() if words})
    by_path = {path: frozenset(words) for path, words in own.items() if words}
    return by_path, built_in(package).union(*by_path.values())


def own_setters(project: Project, path: str, words: frozenset[str]) -> tuple[set[str], set[str]]:
    return setters_in(project.package, project.package.module(path), words)


def _summariser(project: Project, path: str) -> Summariser:
    return Summariser(project.package, path, project.setters, project.is_reference)


def kernels(project: Project, path: str) -> dict[str, Hints]:
    return _summariser(project, path).kernels()


def summary(project: Project, path: str, hints: Hints) -> Summary:
    return _summariser(project, path).summary(hints, project.setters_of(path))


def verdicts(project: Project, path: str, hints: Hints, is_strict: bool) -> Verdicts:
    return judge(path, project.ask("summary", path, hints), project.ways(), is_strict)


def checked(project: Project, strict: frozenset[str]) -> Checked:
    """`strict` has the folders that are checked strictly."""
    package, callers = project.package, project.ask("setters")[0]
    touch("any file")
    paths = [
        path for path, record in package.records.items() if record.is_triggered or path in callers
    ]

    def ask(path: str, hints: Hints) -> Verdicts:
        found: Verdicts = project.ask("verdicts", path, hints, project.folder_of(path) in strict)
        return found

    def own(path: str) -> Hints:
        found: Hints = project.ask("kernels", path).get(path, _NO_HINTS)
        return found

    # Most files launch no kernel that only another file knows of, so this is their final answer.
    project.on_all_cores(
        [p for p in paths if not project.knows("kernels", p)], lambda p: ask(p, own(p))
    )
    hints = {path: own(path) for path in paths}
    for path in paths:
        for other, more in project.ask("kernels", path).items():
            if other != path and other in package.records:
                known = project.ask("summary", other, own(other)).sites if other in paths else ()
                new = {each for each in more if each[:2] not in known}
                hints[other] = hints.get(other, _NO_HINTS) | new
    left = [
        p
        for p, its in hints.items()
        if not project.knows("verdicts", p, its, project.folder_of(p) in strict)
    ]
    project.on_all_cores(left, lambda path: ask(path, hints[path]))
    return Checked(hints, {path: ask(path, hints[path]) for path in sorted(hints)})


def edges(
    project: Project, function: FunctionId, limit: int, within: frozenset[str] | None = None
) -> tuple[Edge, ...]:
    """The first so many. The search is kept, so that asking for more goes on from there."""
    if (function, within) not in project.searches:
        module = project.package.module(function.path)
        analysis = Analysis(project.package, project.setters)
        frame = open_frame(module.definitions(function.unit)[function.scope])
        project.searches[function, within] = Search(into.edges(analysis, frame, within))
    touch(function.path)
    return project.searches[function, within].first(limit)


def is_named_in_a_with(project: Project, function: FunctionId) -> bool:
    """Whether it is worth reading every caller, just to say how many of them are guarded."""
    package, name = project.package, function.name.rpartition(".")[2]
    paths = {
        function.path,
        *(package.paths_with("imported", name) if name == function.name else ()),
    }
    return any(
        next(module.source.occurrences("with", module.units[unit].start, offsets[-1]), None)
        for module in map(package.module, sorted(paths))
        for unit, offsets in module.mentions(name).items()
    )


def below(project: Project, path: str, unit: int) -> set[Place]:
    return units_below(project.package, project.package.module(path), unit)


def starts(project: Project, path: str) -> set[Place]:
    """The file's own units, and those that enter or are decorated by something of it."""
    package, module = project.package, project.package.module(path)
    found = {(path, unit) for unit in range(len(module.units))} | overrides(package, module)
    queue = [name for unit in module.units if unit.owner < 0 and (name := unit.name)]
    queue += [
        n
        for u, each in enumerate(module.units)
        if each.kind == "other" and each.owner < 0 and not module.holds(u, "import")
        for n in module.definitions(u)[0].scope.final
    ]
    for name in queue:
        for user in map(package.module, sorted(package.paths_naming(name) - {path})):
            source = user.source
            entered = (at for at in source.occurrences(name) if search.may_be_entered(source, at))
            found.update((user.path, unit) for unit in user.units_at(entered))
    return found
