"""Keeps users' paths and code from acting on a terminal or a CI runner."""

import os
import re

# Control characters, line separators, bidirectional overrides and undecodable bytes.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line of inert text. GitHub's runner obeys `##[` anywhere in a line."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text).replace("##[", "##\\[")


def in_cell(cell: int) -> str:
    return f":cell {cell}" if cell else ""


def shown_path(path: str) -> str:
    """Relative to the working folder if inside it, and never starting like a workflow command."""
    relative = path.removeprefix(os.path.join(os.getcwd(), ""))
    return os.path.join(".", relative) if relative.lstrip().startswith("::") else relative
