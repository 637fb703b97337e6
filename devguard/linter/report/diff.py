"""Shows a fix as a unified diff."""

import difflib
import os
import sys

from devguard.linter.report import terminal
from devguard.linter.report.safe import shown_path

_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def write_diff(path: str, before: bytes, after: bytes) -> None:
    """Exact bytes in a pipe, so that `patch -p0` can apply it. Inert text on a terminal."""
    name = os.fsencode(shown_path(path) if path.isprintable() else ascii(shown_path(path)))
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines = list(difflib.diff_bytes(difflib.unified_diff, old, new, name, name))
    texts = [line.decode(errors="replace").rstrip("\r\n").expandtabs(4) for line in lines]
    is_inert = all(
        text.isprintable() or text[1:].lstrip("\ufeff\f").isprintable() for text in texts
    )
    is_inert &= not any(text.lstrip().startswith("::") or "##[" in text for text in texts)
    if terminal.wants_colour() or not is_inert:
        escaped = (
            text.replace("::", ":\\:") if text.lstrip().startswith("::") else text for text in texts
        )
        terminal.write([(text, _STYLES.get(text[:1], ""))] for text in escaped)
        return
    sys.stdout.flush()
    for line in lines:
        ended = line.endswith((b"\n", b"\r"))
        sys.stdout.buffer.write(line if ended else line + b"\n\\ No newline at end of file\n")
