"""Settings: `[tool.devguard]` in the nearest pyproject.toml that has one, under the flags."""

import os
import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from devguard.linter.errors import DevguardError
from devguard.linter.findings import RULES
from devguard.linter.fix.context import FIX_GUARD

FORMATS = ("full", "concise", "json", "github", "sarif")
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

    @property
    def all_guards(self) -> tuple[str, ...]:
        name = self.fix_guard.removeprefix("@").partition("(")[0]
        return (*self.guards, name) if name else self.guards

    def matches(self, path: str, patterns: tuple[str, ...]) -> bool:
        """Whether a pattern matches the path, a folder above it, or the name of either."""
        if not patterns:
            return False
        parts = os.path.relpath(path, self.root).split(os.sep)
        names = [".", path, *parts, *("/".join(parts[: n + 1]) for n in range(len(parts)))]
        globs = [os.path.normpath(pattern).replace(os.sep, "/") for pattern in patterns]
        globs += [glob.replace("**/", "") for glob in globs if "**/" in glob]
        return any(fnmatchcase(name, glob) for glob in globs for name in names)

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


def _fit(code: str, selectors: tuple[str, ...]) -> int:
    prefixes = ["" if selector == "ALL" else selector for selector in selectors]
    return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=-1)


def check_codes(selectors: tuple[str, ...], source: str) -> tuple[str, ...]:
    for selector in selectors:
        if not selector or all(_fit(code, (selector,)) < 0 for code in RULES):
            raise DevguardError(f"{source}: unknown rule code `{selector}`")
    return selectors


def read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise DevguardError(f"{path}: cannot read: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise DevguardError(f"{path}: invalid TOML: {error}") from None


class Configs:
    """Finds the config of each folder. `flags` override the fields of the same name."""

    def __init__(self, flags: dict[str, Any], file: str | None = None, isolated: bool = False):
        self._flags = flags
        self._default = self._with_flags(Config(os.getcwd()))
        self._fixed = self._default if isolated else None
        if file:
            self._fixed = self._load(os.path.abspath(file)) or self._default
        self._found: dict[str, Config] = {}

    def of(self, folder: str) -> Config:
        if self._fixed:
            return self._fixed
        if folder not in self._found:
            path, parent = os.path.join(folder, "pyproject.toml"), os.path.dirname(folder)
            own = self._load(path) if os.path.isfile(path) else None
            self._found[folder] = own or (self._default if parent == folder else self.of(parent))
        return self._found[folder]

    def _load(self, path: str) -> Config | None:
        tools = read_toml(path).get("tool")
        table = tools.get("devguard") if isinstance(tools, dict) else None
        return None if table is None else self._with_flags(_parse(table, path))

    def _with_flags(self, config: Config) -> Config:
        flags = dict(self._flags)
        # `--select` starts afresh; the other lists add to the config's.
        if "select" in flags:
            config = replace(config, ignore=(), extend_select=())
        wanted = flags.get("extend_select", ())
        config = replace(config, ignore=tuple(c for c in config.ignore if c not in wanted))
        for name in ("ignore", "extend_select", "extend_exclude"):
            flags[name] = getattr(config, name) + flags.get(name, ())
        return replace(config, **flags)


def _parse(table: object, path: str) -> Config:
    if not isinstance(table, dict):
        raise DevguardError(f"{path}: `tool.devguard` must be a table")
    blank, values = Config(os.path.dirname(path)), {}
    known = {each.name.replace("_", "-"): each.name for each in fields(Config)[1:]}
    for key, value in table.items():
        if key not in known:
            raise DevguardError(f"{path}: unknown key `{key}`; the keys are {', '.join(known)}")
        values[known[key]] = _typed(value, getattr(blank, known[key]), f"{path}: `{key}`")
    config = replace(blank, **values)
    for codes in (
        config.select,
        config.extend_select,
        config.ignore,
        *config.per_file_ignores.values(),
    ):
        check_codes(codes, path)
    for name in config.guards + config.launchers:
        if not re.fullmatch(_DOTTED, name):
            raise DevguardError(f"{path}: `{name}` is not a dotted name")
    if config.output_format not in FORMATS:
        raise DevguardError(f"{path}: `output-format` must be one of {', '.join(FORMATS)}")
    if config.fix_guard and not FIX_GUARD.fullmatch(config.fix_guard):
        raise DevguardError(
            f"{path}: `fix-guard` must look like `package.guard`, `package.guard(tensor.device)` "
            "or `@package.guard`"
        )
    return replace(config, baseline=config.baseline and os.path.join(config.root, config.baseline))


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
