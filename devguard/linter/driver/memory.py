"""Bounds memory where it would grow: with many workers, and in a server that runs for days."""

import gc
import sys

from devguard.linter.driver.parallel import processes

_TEXT_BYTES = 256_000_000


def text_allowed(items: int) -> int:
    """How much source one worker may hold, which takes about ten times its size in memory.

    Each worker also has a fixed cost, so the share falls faster than their number grows.
    """
    return _TEXT_BYTES // processes(items) ** 2


def collect(keeps_parses: bool) -> None:
    """Empties the linter's memos, or only those with no limit of their own, and frees cycles."""
    modules = [m for name, m in [*sys.modules.items()] if name.startswith("devguard.linter.")]
    for memo in (each for module in modules for each in [*vars(module).values()]):
        if hasattr(type(memo), "cache_info") and not (keeps_parses and memo.cache_info().maxsize):
            memo.cache_clear()
    gc.collect()
