"""Replaces a file's contents all at once, or not at all."""

import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from devguard.linter.errors import SourceError


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back a request to end, so that the draft is never left behind."""
    if sys.platform == "win32":
        yield
        return
    held = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@_uninterrupted()
def replace_file(path: str, data: bytes, expected: bytes | None = None) -> None:
    """Keeps the mode, the owner and any symlink. With `expected`, the file must still hold that."""
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".devguard-{os.getpid()}.tmp")
    try:
        status = os.stat(target) if expected is not None or os.path.exists(target) else None
        if status and not (status.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
            raise SourceError("cannot write: the file is read-only")
        with open(draft, "xb") as file:
            if status:
                _copy_permissions(status, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if expected is not None:
            with open(target, "rb") as current:
                if current.read() != expected:
                    raise SourceError("not fixed: it changed while it was being checked")
        os.replace(draft, target)
    except OSError as error:
        raise SourceError(f"cannot write: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _copy_permissions(status: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        with suppress(PermissionError):  # only root may give a file away
            os.chown(path, status.st_uid, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode))
