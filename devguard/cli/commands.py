"""What each command does. Each returns the exit status."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
lazy import subprocess
lazy from importlib.util import find_spec

from devguard.linter.driver.cache import default_folder
from devguard.linter.driver.config import KEYS, Config, Configs
from devguard.linter.driver.job import Job
from devguard.linter.driver.workspace import Workspace
from devguard.linter.errors import DevguardError
from devguard.linter.findings import RULES, Finding
from devguard.linter.report import terminal, text
from devguard.linter.report.safe import shown_path
lazy from devguard.cli import observed
lazy from devguard.cli.server import serve
lazy from devguard.cli.vendor import vendor
lazy from devguard.linter.driver.baseline import DEFAULT_NAME, Baseline, Match
lazy from devguard.linter.report import hosts, machine
lazy from devguard.linter.report.diff import write_diff

_STALE_SHOWN = 20


def _configs(args: Namespace) -> Configs:
    flags = {name: value for name in KEYS if (value := getattr(args, name, None)) is not None}
    if pairs := flags.get("per_file_ignores"):
        flags["per_file_ignores"] = {p: [c for q, c in pairs if q == p] for p, _ in pairs}
    return Configs(flags, args.config, args.isolated)


def _cache(args: Namespace) -> Path | None:
    return None if args.no_cache else Path(args.cache_dir or default_folder())


def _job(args: Namespace) -> Job:
    bar = terminal.ProgressBar(sys.stderr.isatty() and not getattr(args, "quiet", False))
    is_reference = bool(os.environ.get("DEVGUARD_REFERENCE"))
    workspace = Workspace(_configs(args), _cache(args), bar.update, is_reference)
    if "-" in args.paths or args.stdin_filename:
        if set(args.paths) - {"-"}:
            raise DevguardError("give either paths or stdin, not both")
        workspace.read_stdin(os.path.abspath(args.stdin_filename or "-"))
    return Job(workspace, args.paths or ["."], bar.close)


def _main_config(job: Job) -> Config:
    """The first path's config decides what holds for the whole run."""
    first = os.path.abspath(next(iter(job.workspace.unsaved), job.paths[0]))
    return job.workspace.configs.of(first if os.path.isdir(first) else os.path.dirname(first))


def _baseline(args: Namespace, job: Job) -> Baseline | None:
    file, module = _main_config(job).baseline, job.workspace.module
    if args.write_baseline is not None:
        return Baseline(args.write_baseline or file or DEFAULT_NAME, False, module)
    return Baseline(file, True, module) if file and not args.no_baseline else None


@contextmanager
def _output(file: str | None) -> Iterator[None]:
    """Sends stdout to the file, if there is one."""
    if not file:
        yield
        return
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        with (
            open(file, "w", encoding="utf-8", errors="backslashreplace") as out,
            redirect_stdout(out),
        ):
            yield
    except OSError as error:
        raise DevguardError(f"{file}: cannot write: {error.strerror}") from None


def _finish(job: Job, status: int, quiet: bool = False) -> int:
    sys.stdout.flush()
    for problem in sorted(set(job.problems)):
        terminal.complain(job.cells.problem(problem))
    if not (job.files or job.problems or quiet):
        terminal.say(
            "warning", "no file was checked: there is no Python here, or it is all excluded"
        )
    return 2 if job.has_failed else status


def check_command(args: Namespace) -> int:
    target = args.write_baseline
    if target and (os.path.isdir(target) or target.endswith((".py", ".ipynb"))):  # it is a path
        args.paths, args.write_baseline = [*args.paths, target], ""
    job = _job(args)
    if args.show_files:
        with _output(args.output_file):
            terminal.write([(path, "")] for path in sorted(job.files))
        return _finish(job, 0)
    config, baseline = _main_config(job), _baseline(args, job)
    if baseline and args.write_baseline is not None:
        return _write_baseline(job, baseline, bool(args.fix))
    job.baseline = baseline
    if args.diff:
        return _diff(job, args)
    if is_fixing := config.fix or config.fix_only:
        findings = job.fix(args.statistics)
    elif config.output_format == "json" and not args.statistics:
        findings = job.edits()
    else:
        findings = job.check(args.statistics)
    match = baseline.match(findings) if baseline else None
    is_stale = bool(baseline and match and _settle(baseline, match, job, is_fixing, args.quiet))
    new = [] if config.fix_only else [*map(job.cells.finding, match.new if match else findings)]
    if is_fixing and job.workspace.unsaved:  # as a filter: stdout is the fixed text
        sys.stdout.buffer.write(next(iter(job.workspace.unsaved.values())))
        sys.stderr.write(text.as_plain(text.concise(new)))
    elif not config.fix_only:
        with _output(args.output_file):
            _report(new, len(findings) - len(new), job, is_stale and not is_fixing, args)
    elif job.tally.fixed and not args.quiet:
        terminal.write([[(f"Fixed {text.count(job.tally.fixed, 'finding')}.", "")]])
    _suggest_vendoring(job, args.quiet)
    is_changed = is_stale or job.tally.fixed
    has_failed = new or (is_changed and (args.exit_non_zero_on_fix or not is_fixing))
    return _finish(job, int(bool(has_failed) and not args.exit_zero), args.quiet)


def _report(new: list[Finding], known: int, job: Job, is_stale: bool, args: Namespace) -> None:
    match form := _main_config(job).output_format:
        case "json":
            as_json = machine.statistics_json if args.statistics else machine.findings_json
            sys.stdout.write(as_json(new))
        case "sarif":
            sys.stdout.write(hosts.sarif(new, job.problems))
        case "github" | "gitlab":
            sys.stdout.write(getattr(hosts, form)(new))
        case _:
            layout = text.statistics if args.statistics else getattr(text, form)
            is_no_pass = is_stale or bool(job.problems) or not job.files
            ending = text.summary(new, job.tally.fixed, known, is_no_pass, job.tally.unread)
            terminal.write([*layout(new), *(() if args.quiet else ending)])


def _write_baseline(job: Job, baseline: Baseline, is_fixing: bool) -> int:
    findings = job.fix(False) if is_fixing else job.check()
    match = baseline.match(findings)
    baseline.write(match, baseline.stale(match, job.was_checked), accepts_new=True)
    terminal.say("wrote", f"{text.count(len(findings), 'finding')} to {shown_path(baseline.file)}")
    return _finish(job, 0)


def _settle(baseline: Baseline, match: Match, job: Job, is_fixing: bool, quiet: bool) -> bool:
    """Reports the stale entries, or with `--fix` removes them. True if there was that to do."""
    if job.workspace.unsaved or job.has_failed:  # the files on disk may still have the findings
        return False
    stale, name = baseline.stale(match, job.was_checked), shown_path(baseline.file)
    if is_fixing:
        if (is_written := baseline.write(match, stale, accepts_new=False)) and not quiet:
            terminal.say("updated", f"{name}: {len(stale):,} stale removed, none added")
        return is_written
    for each in stale[:_STALE_SHOWN]:
        entry = f"{each.path}: {each.rule} `{each.kernel}` in `{each.function}`"
        terminal.say("error", f"stale baseline entry: {entry}")
    if stale:
        terminal.say("hint", f"{len(stale):,} stale in all; `--fix` removes them from {name}")
    return bool(stale)


def _suggest_vendoring(job: Job, quiet: bool) -> None:
    more, is_smaller = job.tally.more_fixes, job.tally.has_smaller_fix
    gains = [f"fix {more:,} more"] * bool(more) + ["write a smaller diff"] * is_smaller
    if gains and not quiet:
        sys.stdout.flush()
        copy = "with the guard that `devguard vendor PATH` copies into your package"
        terminal.say("hint", f"{copy}, `--fix` would {' and '.join(gains)}")


def _diff(job: Job, args: Namespace) -> int:
    changes = job.preview()
    with _output(args.output_file):
        for change in changes:
            write_diff(change.path, change.before, change.after)
    if not args.quiet:
        fixes = text.count(sum(len(change.fixed) for change in changes), "finding")
        terminal.say("would fix", f"{fixes} in {text.count(len(changes), 'file')}")
    _suggest_vendoring(job, args.quiet)
    return _finish(job, int(bool(changes)), args.quiet)


def list_command(args: Namespace) -> int:
    job = _job(args)
    sites = None if args.observed is None else observed.read(args.observed)  # refused at once
    launches = job.launches()
    with _output(args.output_file):
        if sites is not None:
            observed.write(sites, launches, job.paths, args.output_format)
        elif args.output_format == "json":
            sys.stdout.write(machine.launches_json(launches))
        else:
            terminal.write(text.launches(launches))
    return _finish(job, 0)


def server_command(args: Namespace) -> int:
    _require("server", "lsp", "pygls")
    return serve(lambda: Workspace(_configs(args), _cache(args), lambda *_: None))


def vendor_command(args: Namespace) -> int:
    terminal.say("wrote", shown_path(vendor(args.path)))
    return 0


def rule_command(args: Namespace) -> int:
    if not args.code:
        terminal.write(
            [(code, "bold"), (f"  {rule.name:24}{rule.summary}", "")]
            for code, rule in RULES.items()
        )
        return 0
    codes = [code for code, rule in RULES.items() if args.code.lower() in (code.lower(), rule.name)]
    if not codes:
        raise DevguardError(f"unknown rule code `{args.code}`")
    terminal.write_markdown(RULES[codes[0]].page)
    return 0


def _require(command: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        how = f'install the `{extra}` extra: in a checkout, `pip install ".[{extra}]"`'
        if missing == ["triton"]:  # the extra leaves it to torch
            how = "torch brings it on Linux, but for a CPU build you must `pip install triton`"
        raise DevguardError(f"{command} needs {', '.join(missing)}: {how}")


def selftest_command(args: Namespace) -> int:
    _require("selftest", "runtime", "torch", "triton", "numpy")
    # In a process of its own, so that the linter never imports torch.
    return subprocess.call([sys.executable, "-m", "devguard.testing.selftest"])
