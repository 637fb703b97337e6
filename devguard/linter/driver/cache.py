"""Keeps what is known of a package between runs. A missing, stale or damaged cache is not used.

It lives outside the checkout, and loading it can build nothing but devguard's own plain records.
"""

import io
import os
import pickle
import sys
import time
import zlib
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from devguard.linter import findings
from devguard.linter.devices import model
from devguard.linter.driver import records
from devguard.linter.semantic.files import Record

_KEPT_SECONDS = 30 * 24 * 3600
Question = tuple[Any, ...]  # the name of a function in `questions`, then its arguments
Answers = dict[Question, tuple[bytes, tuple[str, ...]]]  # each pickled, with its inputs


class Knowledge(NamedTuple):
    records: dict[str, Record]  # by path
    answers: Answers
    outside: dict[str, bytes]  # a fingerprint of each path outside the package that was looked at


_PLAIN_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (
        Knowledge,
        Record,
        *(v for m in (findings, model, records) for v in vars(m).values()),
    )
    if isinstance(each, type) and issubclass(each, tuple)
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLAIN_CLASSES:
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in the cache")
        return _PLAIN_CLASSES[module, name]


def unpickled(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DEVGUARD_CACHE_DIR") or Path(home, "devguard"))


@cache
def code_digest() -> bytes:
    """Changes with the linter's code and its packs, so that no other version is trusted."""
    code, packs = Path(findings.__file__).parent.rglob("*.py"), Path(findings.RULES_FOLDER)
    files = sorted([*code, *packs.rglob("*.toml")])
    return sha256(b"".join(map(Path.read_bytes, files)) + sys.version.encode()).digest()


class Cache:
    """The file for one package."""

    def __init__(self, folder: Path, package: str, settings: object) -> None:
        self._path = folder / f"{sha256(os.fsencode(package)).hexdigest()[:32]}.facts"
        self._key = sha256(code_digest() + ascii(settings).encode()).digest()

    def _header(self, body: bytes) -> bytes:
        return self._key + zlib.crc32(body).to_bytes(4, "big")

    def load(self) -> Knowledge | None:
        with suppress(OSError, pickle.UnpicklingError), self._path.open("rb") as file:
            header, body = file.read(len(self._key) + 4), file.read()
            if header == self._header(body):
                return Knowledge(*unpickled(body))
        return None

    def save(self, knowledge: Knowledge) -> None:
        body, folder = pickle.dumps(knowledge), self._path.parent
        draft = self._path.with_suffix(f".{os.getpid()}.facts")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                with draft.open("wb") as file:
                    file.writelines([self._header(body), body])
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
            for old in folder.glob("*.facts"):
                if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                    old.unlink()
