"""What the TOML packs in `rules/` and the user's config say that dotted names do."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from devguard.linter.findings import RULES_FOLDER


class Frameworks:
    def __init__(self, guards: Iterable[str] = (), launchers: Iterable[str] = ()) -> None:
        self.configured = {*guards, *launchers}
        self.stream_arguments: dict[str, int] = {}
        self.names = {
            "any-guards": list(guards),
            "guard-decorators": list(guards),
            "launchers": list(launchers),
        }
        for pack in sorted(Path(RULES_FOLDER).glob("*.toml")):
            table = tomllib.loads(pack.read_text(encoding="utf-8"))
            self.stream_arguments |= table.pop("stream-argument", {})
            for role, names in table.items():
                self.names.setdefault(role, []).extend(names)
        self.packages = frozenset(self.names.pop("packages"))
        self.backends = frozenset(self.names.pop("backends"))
        self._listed: dict[str, frozenset[str]] = {}
        for role, names in self.names.items():
            for name in names:
                self._listed[name] = self._listed.get(name, frozenset()) | {role}
        self._roles: dict[str, frozenset[str]] = {}
        self.configured_words = {name.rpartition(".")[2] for name in launchers}
        self._gated: dict[tuple[str, ...], dict[str, set[str]]] = {}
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

    def stream_argument(self, dotted: str) -> int | None:
        listed = (self.stream_arguments.get(ending) for ending in _endings(dotted))
        return next((position for position in listed if position is not None), None)

    def words(self, *roles: str) -> frozenset[str]:
        """The last part of each name with one of these roles."""
        if roles not in self._words:
            names = [name for role in roles for name in self.names[role]]
            self._words[roles] = frozenset(name.rpartition(".")[2] for name in names)
        return self._words[roles]

    def gated_words(self, *roles: str) -> dict[str, set[str]]:
        """Each of those words with the first part of its names, or "" where that says nothing."""
        if roles not in self._gated:
            found = self._gated[roles] = {}
            for parts in (name.split(".") for role in roles for name in self.names[role]):
                found.setdefault(parts[-1], set()).add(
                    parts[0] if parts[0] in self.packages else ""
                )
        return self._gated[roles]


def _endings(dotted: str) -> list[str]:
    parts = dotted.split(".")
    anywhere_inside = f"{parts[0]}.*.{parts[-1]}"
    return [anywhere_inside, *(".".join(parts[start:]) for start in range(len(parts)))]
