"""The command line: its arguments, and how a run ends."""

import argparse
import gc
import io
import os
import sys
from typing import NoReturn

from devguard import __version__
from devguard.linter.driver.config import FORMATS
from devguard.linter.errors import DevguardError
from devguard.linter.report.terminal import say
lazy from devguard.cli import commands

_COMMANDS = ("check", "list", "server", "rule", "vendor", "selftest")
_RECURSION_LIMIT = 25_000  # the visitor recurses over the longest chains that `limits.py` allows


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DevguardError(f"{message} (see `{self.prog} --help`)")


def _comma_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _pairs(text: str) -> list[tuple[str, str]]:
    parts = [each.rpartition(":") for each in _comma_list(text)]
    if not all(pattern for pattern, _, _ in parts):
        raise argparse.ArgumentTypeError("expected GLOB:CODE")
    return [(pattern, code) for pattern, _, code in parts]


def _add_file_options(parser: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("paths", nargs="*", metavar="PATH", help="files or folders (default: .); - for stdin")
    add("--output-format", choices=formats)
    add("-o", "--output-file", metavar="FILE", help="write the output here, not to stdout")
    add("--strict", action=either, help="want a guard in the launching function itself")
    add("--stdin-filename", metavar="PATH", help="where the text on stdin belongs")
    for flag, what in (("--exclude", "skip these"), ("--extend-exclude", "skip these too")):
        add(flag, action="extend", type=_comma_list, metavar="GLOB", help=what)
    add("--force-exclude", action=either, help="apply excludes to named files too")
    add("--respect-gitignore", action=either, help="skip what git ignores (default)")
    for flag, metavar, what in (
        ("--guards", "NAME", "dotted names that select the device"),
        ("--launchers", "NAME", "dotted names that launch on the current device"),
        ("--device-set-by-caller", "GLOB", "files that run with one GPU for each process"),
    ):
        add(flag, action="extend", type=_comma_list, metavar=metavar, help=what)
    _add_config_options(parser)


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    add, what = parser.add_argument, "a TOML file to use for every file, or one setting"
    add("--config", action="append", default=[], metavar="FILE|KEY=VALUE", help=what)
    add("--isolated", action="store_true", help="ignore all config files")
    add("-n", "--no-cache", action="store_true", help="neither read nor write the cache")
    add("--cache-dir", metavar="FOLDER", help="default: devguard in the user's cache folder")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="devguard",
        description="Finds and fixes kernel launches that would run on the wrong GPU.",
        epilog="`devguard --fix [PATH...]` is short for `devguard check --fix [PATH...]`.",
    )
    parser.add_argument("-V", "--version", action="version", version=f"devguard {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    check = commands.add_parser("check", help="report findings", allow_abbrev=False)
    _add_file_options(check, FORMATS)
    add = check.add_argument
    either = argparse.BooleanOptionalAction
    add("--fix", action=either, help="apply the fixes, and drop stale baseline entries")
    add("--fix-only", action=either, help="fix, and neither report nor fail on what is left")
    add("--diff", action="store_true", help="show the fixes instead of applying them")
    lists = {"--select": "run only", "--extend-select": "also run", "--ignore": "do not run"}
    for flag, what in lists.items():
        add(flag, action="extend", type=_comma_list, metavar="CODE", help=f"{what} these rules")
    what = "do not run this rule in these files"
    add("--per-file-ignores", action="extend", type=_pairs, metavar="GLOB:CODE", help=what)
    add("--fix-guard", metavar="NAME", help="the guard that fixes write")
    add("--statistics", action="store_true", help="count findings by rule and by entry point")
    add("--baseline", metavar="FILE", help="report only findings that are not in this file")
    add("--no-baseline", action="store_true", help="report the baselined findings too")
    add("--write-baseline", nargs="?", const="", metavar="FILE", help="accept today's findings")
    add("--show-files", action="store_true", help="print the files that would be checked")
    add("-e", "--exit-zero", action="store_true", help="exit with 0 even if there are findings")
    add("--exit-non-zero-on-fix", action="store_true", help="exit with 1 if a file was changed")
    add("-q", "--quiet", action="store_true", help="print findings and errors, but no summary")

    listing = commands.add_parser("list", help="show every launch with its verdict")
    _add_file_options(listing, FORMATS[:3])
    listing.add_argument(
        "--observed", metavar="FILE", help="compare with a report of `pytest --devguard-report`"
    )
    server = commands.add_parser("server", help="run the language server, on stdin and stdout")
    _add_config_options(server)
    server.add_argument("--stdio", action="store_true", help=argparse.SUPPRESS)  # clients add it
    rule = commands.add_parser("rule", help="explain a rule, or list them all")
    rule.add_argument("code", nargs="?", metavar="CODE")
    vendor = commands.add_parser("vendor", help="copy the guard into a project, for `--fix` to use")
    vendor.add_argument("path", metavar="PATH", help="a .py file, or a folder for _devguard.py")
    commands.add_parser("selftest", help="run the two-GPU checks on this machine")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0] not in _COMMANDS and not {"--fix", "--fix-only", "--diff"}.isdisjoint(argv):
        argv = ["check", *argv]
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse leaves behind the paths that follow a flag which follows a path.
    if rest and (not hasattr(args, "paths") or any(each.startswith("--") for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.paths = [*getattr(args, "paths", ()), *rest]
    return args


def run(argv: list[str]) -> int:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    try:
        args = _parse(argv)
        status: int = getattr(commands, f"{args.command}_command")(args)
    except DevguardError as error:
        say("error", str(error))
        return 2
    return status


def main() -> NoReturn:
    gc.disable()  # nearly all that a run allocates is alive until it ends
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141  # as if by SIGPIPE, which is what `| head` expects
    except OSError as error:
        print(f"error: {error.strerror or error}", file=sys.stderr)
        status = 2
    os._exit(status)  # freeing every fact one by one would add a tenth to the run
