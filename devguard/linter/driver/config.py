"""Settings: those of the nearest config file, under `--config KEY=VALUE`, under the flags."""

import os
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import translate
from functools import lru_cache
from typing import Any

from devguard.linter.errors import DevguardError
from devguard.linter.findings import RULES
from devguard.linter.fix.context import FIX_GUARD

FORMATS = ("full", "concise", "json", "github", "gitlab", "sarif")
FILE_NAMES = (".devguard.toml", "devguard.toml", "pyproject.toml")  # the first in a folder wins
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


@dataclass(frozen=True, eq=False)
class Config:
    root: str  # the folder that patterns are relative to
    select: tuple[str, ...] = ("ALL",)
    extend_select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    per_file_ignores: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exclude: tuple[str, ...] = ()
    extend_exclude: tuple[str, ...] = ()
    force_exclude: bool = False
    respect_gitignore: bool = True
    strict: bool = False
    guards: tuple[str, ...] = ()
    launchers: tuple[str, ...] = ()
    fix_guard: str = ""
    device_set_by_caller: tuple[str, ...] = ()
    baseline: str = ""
    output_format: str = "full"
    fix: bool = False
    fix_only: bool = False

    @property
    def all_guards(self) -> tuple[str, ...]:
        name = self.fix_guard.removeprefix("@").partition("(")[0]
        return (*self.guards, name) if name else self.guards

    def matches(self, path: str, patterns: tuple[str, ...]) -> bool:
        """Whether a pattern matches the path, a folder above it, or the name of either."""
        if not patterns:
            return False
        parts = relative(path, self.root).split("/")
        folders = ("/".join(parts[: n + 1]) for n in range(1, len(parts)))
        return any(map(_matcher(patterns), (".", path.replace(os.sep, "/"), *parts, *folders)))

    def excludes(self, path: str) -> bool:
        return self.matches(path, self.exclude + self.extend_exclude)

    def codes_for(self, path: str) -> set[str]:
        """As in ruff, the longer of two prefixes wins, and `ignore` wins a tie."""
        selected = self.select + self.extend_select
        codes = {code for code in RULES if _fit(code, selected) > _fit(code, self.ignore)}
        for pattern, ignored in self.per_file_ignores.items():
            if self.matches(path, (pattern.removeprefix("!"),)) != pattern.startswith("!"):
                codes = {code for code in codes if _fit(code, ignored) < 0}
        return codes


KEYS = [each.name for each in fields(Config)[1:]]


def relative(path: str, folder: str) -> str:
    """With `/` on any system. A path on another drive stays whole."""
    try:
        is_inside = path.startswith(folder + os.sep)
        path = path[len(folder) + 1 :] if is_inside else os.path.relpath(path, folder)
    except ValueError:
        pass
    return path.replace(os.sep, "/")


@lru_cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    globs = [os.path.normpath(pattern).replace(os.sep, "/") for pattern in patterns]
    globs += [glob.replace("**/", "") for glob in globs if "**/" in glob]
    return re.compile("|".join(map(translate, globs))).match


def _fit(code: str, selectors: tuple[str, ...]) -> int:
    prefixes = ["" if selector == "ALL" else selector for selector in selectors]
    return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=-1)


def read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise DevguardError(f"{path}: cannot read: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise DevguardError(f"{path}: invalid TOML: {error}") from None


class Configs:
    """Finds the config of each folder. `options` are those of `--config`: a file, or settings."""

    def __init__(self, flags: dict[str, Any], options: Sequence[str] = (), isolated: bool = False):
        files = [each for each in options if "=" not in each or os.path.isfile(each)]
        if len(files) > 1:
            raise DevguardError("--config: give one file at most")
        settings = {
            k: v for each in options if each not in files for k, v in _setting(each).items()
        }
        given = _parse({name.replace("_", "-"): value for name, value in flags.items()}, "")
        self._layers = _from_here(settings), _from_here(given)
        self.default = self._overridden(Config(os.getcwd()))
        self._fixed = self.default if isolated else None
        if files:
            self._fixed = self._load(os.path.abspath(files[0])) or self.default
        self._found: dict[str, Config] = {}

    def of(self, folder: str) -> Config:
        if self._fixed:
            return self._fixed
        if folder not in self._found:
            paths, parent = (os.path.join(folder, n) for n in FILE_NAMES), os.path.dirname(folder)
            own = next(filter(None, map(self._load, filter(os.path.isfile, paths))), None)
            self._found[folder] = own or (self.default if parent == folder else self.of(parent))
        return self._found[folder]

    def _load(self, path: str) -> Config | None:
        whole, (folder, name) = read_toml(path), os.path.split(path)
        tools = whole.get("tool")
        table = tools.get("devguard") if isinstance(tools, dict) else None
        if table is None and name == "pyproject.toml":
            return None
        values = _parse(whole if table is None else table, path)
        if values.get("baseline"):
            values["baseline"] = os.path.join(folder, values["baseline"])
        return self._overridden(Config(folder, **values))

    def _overridden(self, config: Config) -> Config:
        for values in map(dict, self._layers):
            # `select` starts afresh; `ignore` and the lists that extend add to what there is.
            if "select" in values:
                config = replace(config, ignore=(), extend_select=())
            wanted = values.get("extend_select", ())
            config = replace(config, ignore=tuple(c for c in config.ignore if c not in wanted))
            for name in ("ignore", "extend_select", "extend_exclude"):
                values[name] = getattr(config, name) + values.get(name, ())
            config = replace(config, **values)
        return config


def _setting(text: str) -> dict[str, Any]:
    try:
        return _parse(tomllib.loads(text), "--config")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DevguardError(
            f"--config: `{text}` is neither a file nor TOML, which quotes its strings: {error}"
        ) from None


def _from_here(values: dict[str, Any]) -> dict[str, Any]:
    """A pattern on the command line may start from the working folder, as in ruff."""

    def whole(pattern: str) -> list[str]:
        return [os.path.abspath(pattern) + end for end in ("", "/*")]

    for name in values.keys() & {"exclude", "extend_exclude", "device_set_by_caller"}:
        values[name] += tuple(each for pattern in values[name] for each in whole(pattern))
    table = values.get("per_file_ignores", {})
    table |= {each: table[p] for p in table if not p.startswith("!") for each in whole(p)}
    return values


def _parse(table: object, source: str) -> dict[str, Any]:
    """The checked values, by the names of `Config`'s fields. With no `source`, they are flags."""
    if not isinstance(table, dict):
        raise DevguardError(f"{source}: `tool.devguard` must be a table")
    blank, values = Config(""), {}
    known = {name.replace("_", "-"): name for name in KEYS}
    for key, value in table.items():
        if key not in known:
            raise DevguardError(f"{source}: unknown key `{key}`; the keys are {', '.join(known)}")
        values[known[key]] = value = _typed(value, getattr(blank, known[key]), f"{source}: `{key}`")
        if fault := _fault(key, value):
            raise DevguardError(f"{source or '--' + key}: {fault}")
    return values


def _fault(key: str, value: Any) -> str | None:
    match key:
        case "select" | "extend-select" | "ignore":
            unknown = (s for s in value if not s or all(_fit(code, (s,)) < 0 for code in RULES))
            return next((f"unknown rule code `{each}`" for each in unknown), None)
        case "per-file-ignores":
            return _fault("ignore", [code for codes in value.values() for code in codes])
        case "guards" | "launchers":
            wrong = (name for name in value if not re.fullmatch(_DOTTED, name))
            return next((f"`{name}` is not a dotted name" for name in wrong), None)
        case "output-format" if value not in FORMATS:
            return f"`output-format` must be one of {', '.join(FORMATS)}"
        case "fix-guard" if value and not FIX_GUARD.fullmatch(value):
            return (
                "`fix-guard` must look like `package.guard`, `package.guard(tensor.device)` "
                "or `@package.guard`"
            )
    return None


def _typed(value: object, like: object, label: str) -> Any:
    if isinstance(like, tuple):
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise DevguardError(f"{label} must be a list of strings")
        return tuple(value)
    if not isinstance(value, type(like)):
        wanted = {bool: "true or false", str: "a string", dict: "a table"}[type(like)]
        raise DevguardError(f"{label} must be {wanted}")
    if isinstance(value, dict):
        return {key: _typed(each, (), f"{label}: `{key}`") for key, each in value.items()}
    return value
