"""The findings that a project has accepted. Entries hold no line numbers, so edits keep them."""

import json
import os
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.findings import Finding
from devguard.linter.fix.write import replace_file

VERSION = 1
DEFAULT_NAME = "devguard-baseline.json"


class Key(NamedTuple):
    path: str  # relative to the baseline's folder
    function: str
    rule: str
    kernel: str


class Baseline:
    def __init__(self, file: str, must_exist: bool) -> None:
        self.file = os.path.abspath(file)
        self._folder = os.path.dirname(self.file)
        self.entries = self._read() if must_exist or os.path.exists(file) else Counter[Key]()
        self.unmatched = self.entries.copy()

    def _read(self) -> Counter[Key]:
        try:
            with open(self.file, "rb") as file:
                data = json.loads(file.read())
            if data["version"] != VERSION:
                raise DevguardError(
                    f"{self.file}: baseline version {data['version']} needs a newer devguard"
                )
            entries = Counter[Key]()
            for entry in data["entries"]:
                entries[Key(*(str(entry[name]) for name in Key._fields))] += int(entry["count"])
        except OSError as error:
            raise DevguardError(
                f"{self.file}: cannot read the baseline: {error.strerror}"
            ) from None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DevguardError(f"{self.file}: not a devguard baseline: {error}") from None
        return entries

    def _key(self, finding: Finding) -> Key:
        path = os.path.relpath(finding.path, self._folder).replace(os.sep, "/")
        return Key(path, finding.function.name, finding.code, finding.subject)

    def path_of(self, key: Key) -> str:
        return os.path.normpath(os.path.join(self._folder, key.path))

    def split(self, findings: list[Finding], final: bool = True) -> list[Finding]:
        """The findings that are new. Unless `final`, their entries can be matched again."""
        left, new = self.unmatched if final else self.unmatched.copy(), []
        for finding in findings:
            key = self._key(finding)
            if left[key] > 0:
                left[key] -= 1
            else:
                new.append(finding)
        return new

    def stale(self, was_checked: Callable[[str, str], bool]) -> list[Key]:
        left = (key for key, number in self.unmatched.items() if number > 0)
        return sorted(key for key in left if was_checked(self.path_of(key), key.rule))

    def write(self, findings: list[Finding], was_checked: Callable[[str, str], bool]) -> None:
        """Entries for files and rules that this run did not check are kept."""
        kept = {k: n for k, n in self.entries.items() if not was_checked(self.path_of(k), k.rule)}
        entries = kept | Counter(map(self._key, findings))
        lines = [
            f"    {json.dumps(key._asdict() | {'count': entries[key]})}" for key in sorted(entries)
        ]
        text = f'{{\n  "version": {VERSION},\n  "entries": [\n' + ",\n".join(lines) + "\n  ]\n}\n"
        try:
            replace_file(self.file, text.encode())
        except SourceError as error:
            raise DevguardError(f"{self.file}: {error.cause}") from None
