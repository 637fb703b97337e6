"""What each command does. Each returns the exit status."""

import os
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from devguard.linter.driver.baseline import DEFAULT_NAME, Baseline
from devguard.linter.driver.cache import default_folder
from devguard.linter.driver.config import KEYS, Config, Configs
from devguard.linter.driver.job import Job
from devguard.linter.driver.workspace import Workspace
from devguard.linter.errors import DevguardError
from devguard.linter.findings import RULES, Problem
from devguard.linter.report import machine, terminal, text
from devguard.linter.report.safe import shown_path

_STALE_SHOWN = 20


def _configs(args: Namespace) -> Configs:
    flags = {name: value for name in KEYS if (value := getattr(args, name, None)) is not None}
    if pairs := flags.get("per_file_ignores"):
        flags["per_file_ignores"] = {p: [c for q, c in pairs if q == p] for p, _ in pairs}
    return Configs(flags, args.config, args.isolated)


def _job(args: Namespace) -> Job:
    cache = None if args.no_cache else Path(args.cache_dir or default_folder())
    bar = terminal.ProgressBar(sys.stderr.isatty() and not getattr(args, "quiet", False))
    configs = _configs(args)
    workspace = Workspace(configs, cache, bar.update, bool(os.environ.get("DEVGUARD_REFERENCE")))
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
    file = args.baseline or _main_config(job).baseline
    if args.write_baseline is not None:
        return Baseline(args.write_baseline or file or DEFAULT_NAME, must_exist=False)
    return Baseline(file, must_exist=True) if file and not args.no_baseline else None


def _finish(problems: list[Problem], status: int) -> int:
    sys.stdout.flush()
    for problem in sorted(set(problems)):
        terminal.complain(problem)
    return 2 if any(problem.is_fatal for problem in problems) else status


def check_command(args: Namespace) -> int:
    target = args.write_baseline
    if target and (os.path.isdir(target) or target.endswith(".py")):  # `--write-baseline src/`
        args.paths, args.write_baseline = [*args.paths, target], ""
    job = _job(args)
    args.output_format = args.output_format or _main_config(job).output_format
    baseline = _baseline(args, job)
    if baseline and args.write_baseline is not None:
        return _write_baseline(job, baseline, args)
    if args.diff:
        return _diff(job, baseline, args.quiet)
    findings = job.fix(baseline, args.statistics) if args.fix else job.check(args.statistics)
    new = baseline.split(findings) if baseline else findings
    status = int(bool(new) and not args.exit_zero)
    if args.fix and job.workspace.unsaved:  # as a filter: stdout is the fixed text
        sys.stdout.buffer.write(next(iter(job.workspace.unsaved.values())))
        sys.stderr.write(text.as_plain(text.concise(new)))
        return _finish(job.problems, status)
    if args.output_format == "json":
        sys.stdout.write(
            (machine.statistics_json if args.statistics else machine.findings_json)(new)
        )
    elif args.output_format == "sarif":
        sys.stdout.write(machine.sarif(new, job.problems))
    elif args.output_format == "github":
        sys.stdout.write(machine.github(new))
    else:
        layout = text.statistics if args.statistics else getattr(text, args.output_format)
        ending = text.summary(new, job.tally.fixed, len(findings) - len(new), bool(job.problems))
        terminal.write([*layout(new), *(() if args.quiet else ending)])
    if baseline:
        _warn_of_stale(baseline, job)
    _suggest_vendoring(job, args.quiet)
    return _finish(job.problems, status)


def _write_baseline(job: Job, baseline: Baseline, args: Namespace) -> int:
    findings = job.fix(None, False) if args.fix else job.check()
    baseline.write(findings, job.was_checked)
    terminal.say("wrote", f"{text.count(len(findings), 'finding')} to {shown_path(baseline.file)}")
    return _finish(job.problems, 0)


def _warn_of_stale(baseline: Baseline, job: Job) -> None:
    sys.stdout.flush()
    stale = baseline.stale(job.was_checked)
    for key in stale[:_STALE_SHOWN]:
        entry = f"{key.path}: {key.rule} `{key.kernel}` in `{key.function}`"
        terminal.say("warning", f"stale baseline entry: {entry}")
    if stale:
        terminal.say("warning", f"{len(stale):,} stale in all; `--write-baseline` drops them")


def _suggest_vendoring(job: Job, quiet: bool) -> None:
    more, is_smaller = job.tally.more_fixes, job.tally.has_smaller_fix
    gains = [f"fix {more:,} more"] * bool(more) + ["write a smaller diff"] * is_smaller
    if gains and not quiet:
        sys.stdout.flush()
        copy = "with the guard that `devguard vendor PATH` copies into your package"
        terminal.say("hint", f"{copy}, `--fix` would {' and '.join(gains)}")


def _diff(job: Job, baseline: Baseline | None, quiet: bool) -> int:
    from devguard.linter.report.diff import write_diff

    changes = job.preview(baseline)
    for change in changes:
        write_diff(change.path, change.before, change.after)
    if not quiet:
        fixes = text.count(sum(len(change.fixed) for change in changes), "finding")
        terminal.say("would fix", f"{fixes} in {text.count(len(changes), 'file')}")
    _suggest_vendoring(job, quiet)
    return _finish(job.problems, int(bool(changes)))


def list_command(args: Namespace) -> int:
    job = _job(args)
    if args.observed is not None:
        from devguard.cli import observed

        sites = observed.read(args.observed)  # first, so that a bad file is refused at once
        observed.write(sites, job.launches(), job.paths, args.output_format)
    elif args.output_format == "json":
        sys.stdout.write(machine.launches_json(job.launches()))
    else:
        terminal.write(text.launches(job.launches()))
    return _finish(job.problems, 0)


def vendor_command(args: Namespace) -> int:
    from devguard.cli.vendor import vendor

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
    page = RULES[codes[0]].page
    if terminal.wants_colour():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(page))
    else:
        sys.stdout.write(page)
    return 0


def selftest_command(args: Namespace) -> int:
    if missing := [name for name in ("torch", "triton", "numpy") if not find_spec(name)]:
        raise DevguardError(
            f"selftest needs {', '.join(missing)}: install the `runtime` extra, "
            'with `pip install ".[runtime]"` in a checkout of devguard'
        )
    import subprocess

    # In a process of its own, so that the linter never imports torch.
    return subprocess.call([sys.executable, "-m", "devguard.testing.selftest"])
