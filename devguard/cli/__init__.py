"""The command line."""

from devguard.cli.arguments import main, run

__all__ = ["main", "run"]
