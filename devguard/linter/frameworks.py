"""What the TOML packs in `rules/` and the user's config say that dotted names do."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from devguard.linter.findings import RULES_FOLDER


class Frameworks:
    def __init__(self, guards: Iterable[str] = (), launchers: Iterable[str] = ()) -> None:
        self.configured = {*guards, *launchers}
        self.tables: dict[str, dict[str, Any]] = {}
        self.names = {
            "any-guards": list(guards),
            "guard-decorators": list(guards),
            "launchers": list(launchers),
        }
        for pack in sorted(Path(RULES_FOLDER).rglob("*.toml")):
            for key, listed in tomllib.loads(pack.read_text(encoding="utf-8")).items():
                if isinstance(listed, dict):
                    self.tables.setdefault(key, {}).update(listed)
                else:
                    self.names.setdefault(key, []).extend(listed)
        self.packages = frozenset(self.names.pop("packages"))
        self._gates = self.packages | {*self.names.pop("libraries")}
        self.backends = frozenset(self.names.pop("backends"))
        self._listed: dict[str, frozenset[str]] = {}
        for role, names in self.names.items():
            for name in names:
                self._listed[name] = self._listed.get(name, frozenset()) | {role}
        self._roles: dict[str, frozenset[str]] = {}
        self.configured_words = {name.rpartition(".")[2] for name in launchers}
        self._gated: dict[tuple[str, ...], dict[str, set[tuple[str, str]]]] = {}
        self._words: dict[tuple[str, ...], frozenset[str]] = {}

    def roles(self, dotted: str) -> frozenset[str]:
        """The roles of the longest listed name that `dotted` ends in."""
        if dotted not in self._roles:
            endings = (self._listed.get(ending) for ending in _endings(dotted))
            self._roles[dotted] = next(filter(None, endings), frozenset())
        return self._roles[dotted]

    def is_device_code(self, dotted: str) -> bool:
        return "device-code" in self.roles(dotted)

    def is_configured(self, dotted: str) -> bool:
        return bool(self.configured) and not self.configured.isdisjoint(_endings(dotted))

    def look_up(self, table: str, dotted: str) -> Any:
        """What one of the packs' tables says of the name, or None."""
        listed = self.tables[table]
        return next((listed[each] for each in _endings(dotted) if each in listed), None)

    def words(self, *roles: str) -> frozenset[str]:
        """The last part of each name with one of these roles."""
        if roles not in self._words:
            names = [name for role in roles for name in self.names[role]]
            self._words[roles] = frozenset(name.rpartition(".")[2] for name in names)
        return self._words[roles]

    def gated_words(self, *roles: str) -> dict[str, set[tuple[str, str]]]:
        """Each of those words with its package and module, or "" where they say nothing."""
        if roles not in self._gated:
            found = self._gated[roles] = {}
            for first, *rest in (name.split(".") for role in roles for name in self.names[role]):
                module = rest[0] if len(rest) > 1 and rest[0] != "*" else ""
                gate = (first, module) if first in self._gates else ("", "")
                found.setdefault([first, *rest][-1], set()).add(gate)
        return self._gated[roles]


def _endings(dotted: str) -> list[str]:
    parts = dotted.split(".")
    anywhere_inside = f"{parts[0]}.*.{parts[-1]}"
    return [anywhere_inside, *(".".join(parts[start:]) for start in range(len(parts)))]
