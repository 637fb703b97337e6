"""Asks git what it ignores. Only git knows its index, its settings and every form of pattern."""

import os
from contextlib import suppress
lazy import subprocess

_LIST = "ls-files -z --others --ignored --exclude-standard --directory"
# A hook is given these for its own repository and working folder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def ignored_below(folder: str) -> frozenset[str]:
    """The ignored files and folders. If git cannot say, there are none, so all are checked."""
    environment = {k: v for k, v in os.environ.items() if k not in _HOOK_VARIABLES}
    # A repository's own settings could name a program as its monitor.
    command = ["git", "-C", folder, "-c", "core.fsmonitor=false", *_LIST.split()]
    with suppress(OSError):
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        names = os.fsdecode(done.stdout).split("\0")[:-1]
        return frozenset(os.path.normpath(os.path.join(folder, name)) for name in names)
    return frozenset()
