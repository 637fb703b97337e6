"""Finds the files to check, and the package that each belongs to."""

import os

from devguard.linter.driver.config import Configs
from devguard.linter.driver.ignored import ignored_below
from devguard.linter.driver.namespaces import Namespaces
from devguard.linter.findings import Problem

_TOOL_FOLDERS = {
    *(".bzr", ".direnv", ".eggs", ".git", ".hg", ".ipynb_checkpoints", ".mypy_cache", ".nox"),
    *(".pants.d", ".pyenv", ".pytest_cache", ".ruff_cache", ".svn", ".tox", ".venv", "venv"),
    *("__pycache__", "__pypackages__", "_build", "buck-out", "dist", "node_modules"),
    "site-packages",
}
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def ancestors(folder: str) -> list[str]:
    """The folder and those above it, nearest first."""
    found = [folder]
    while (parent := os.path.dirname(found[-1])) != found[-1]:
        found.append(parent)
    return found


class Files:
    def __init__(self, configs: Configs) -> None:
        self.problems: list[Problem] = []
        self._configs = configs
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self._ignored: dict[str, frozenset[str]] = {}
        self._namespaces = Namespaces()
        self._tops: dict[str, str | None] = {}

    def named(self, paths: list[str]) -> list[str]:
        """The files to report on."""
        found: dict[str, None] = {}
        for path in map(os.path.abspath, paths):
            config = self._configs.of(path if os.path.isdir(path) else os.path.dirname(path))
            if not os.path.exists(path):
                self.problems.append(Problem(path, "no such file or directory"))
            elif config.force_exclude and config.excludes(path):
                continue
            elif os.path.isdir(path):
                # A folder that is asked for by name is checked, even if a pattern covers it.
                files, asked = self.walk(path), config.excludes(path)
                kept = (
                    f
                    for f in files
                    if asked or not self._configs.of(os.path.dirname(f)).excludes(f)
                )
                found.update(dict.fromkeys(kept))
            else:
                found[path] = None
        return list(found)

    def walk(self, top: str) -> list[str]:
        found, folders = [], [top]
        for folder in folders:
            files, below = self.listing(folder)
            found += files
            folders += below
        return found

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """A folder's Python files and subfolders. Links to folders are not followed."""
        if folder not in self._listings:
            files, folders = self._listings[folder] = [], []
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError as error:
                entries = []
                self.problems.append(Problem(folder, f"cannot read: {error.strerror}"))
            ignored = self._ignored_in(folder)
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                is_wanted = not _is_tool_folder(entry) if is_folder else _is_python(entry)
                if is_wanted and not (
                    entry.path in ignored and self._configs.of(folder).respect_gitignore
                ):
                    (folders if is_folder else files).append(entry.path)
        return self._listings[folder]

    def _ignored_in(self, folder: str) -> frozenset[str]:
        """One answer serves the folders below, down to the next repository."""
        outer = self._ignored.get(os.path.dirname(folder))
        if outer is None or _is_repository(folder):
            outer = ignored_below(folder) if any(map(_is_repository, ancestors(folder))) else None
        return self._ignored.setdefault(folder, outer or frozenset())

    def top(self, folder: str) -> str | None:
        """The outermost package round the folder, or None if it just holds scripts."""
        if folder not in self._tops:
            parent, name = os.path.split(folder)
            is_project = parent == folder or _is_project(folder)
            outer = None if is_project else self.top(parent)
            if outer and name in _TOOL_FOLDERS and not _has_init(folder):
                outer = None
            self._tops[folder] = outer or (folder if _has_init(folder) else None)
        return self._tops[folder]

    def package(self, folder: str) -> tuple[str, bool]:
        """The folder whose files count together with this one's, and whether its subfolders do."""
        top = self.top(folder)
        line = ancestors(top or folder)[:4]
        for inner, candidate in [*zip(["", *line], line, strict=False)][bool(top) :]:
            if _is_project(candidate) or not os.path.basename(candidate).isidentifier():
                break
            if self._namespaces.holds(candidate, os.path.basename(inner)):
                top = candidate
        return top or folder, bool(top)

    def roots(self, top: str, is_package: bool) -> list[str]:
        """Where absolute imports are looked for."""
        found = ancestors(os.path.dirname(top) if is_package else top)
        project = next((n for n, folder in enumerate(found) if _is_project(folder)), 0)
        return [*found[: project + 1], os.path.join(found[project], "src")]


def project_file(folder: str) -> str | None:
    paths = (os.path.join(each, "pyproject.toml") for each in ancestors(folder))
    return next(filter(os.path.isfile, paths), None)


def _is_project(folder: str) -> bool:
    marks = _PROJECT_MARKS if not _has_init(folder) else ("pyproject.toml", ".git")
    return any(os.path.exists(os.path.join(folder, mark)) for mark in marks)


def _is_repository(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _has_init(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))


def _is_python(entry: os.DirEntry[str]) -> bool:
    """`isfile` is slower, but follows links without failing on a loop."""
    if not entry.name.endswith((".py", ".ipynb")):
        return False
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry)


def _is_tool_folder(entry: os.DirEntry[str]) -> bool:
    return entry.name in _TOOL_FOLDERS and not _has_init(entry.path)
