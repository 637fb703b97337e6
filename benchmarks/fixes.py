"""Runs `--fix` on copies of real libraries, with and without the vendored guard, and audits it.

python benchmarks/fixes.py [--only copy|inline] [--keep FOLDER] [NAME==VERSION | PACKAGE_FOLDER ...]

The audit reads the result with `ast` alone, so that it shares no mistake with the linter.
"""

import argparse
import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peers import source

RELEASES = [
    "vllm==0.36.0",
    "liger-kernel==0.8.7",
    "fla-core==0.6.2",
    "torchao==0.18.0",
    "sglang==0.5.21",
]
BACKENDS = {"xpu": "xpu", "npu": "npu", "ascend": "npu", "mlu": "mlu", "musa": "musa", "hpu": "hpu"}
GUARD = re.compile(r"(\w+)\.device\.type == '(\w+)'|^_?device_context\((\w+)\)$")
FINDING = re.compile(r"^(?P<path>.+?):\d+:\d+: (?P<code>DG\d+)(?P<fixable> \[\*\])?", re.M)
Function = ast.FunctionDef | ast.AsyncFunctionDef


def run(root: Path, *command: str) -> tuple[str, float]:
    """Its output, and the CPU time that it took."""
    start, tool = os.times(), [sys.executable, "-m", *command, "--no-cache"]
    done = subprocess.run(tool, cwd=root, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"{command}: {done.stderr}")
    return done.stdout, sum(os.times()[2:4]) - sum(start[2:4])


def check(root: Path, *arguments: str) -> tuple[list[re.Match[str]], float]:
    """Not as JSON, which would plan every fix."""
    text, time = run(root, "devguard", "check", "--output-format", "concise", *arguments)
    (root / "left.txt").write_text(text)
    return list(FINDING.finditer(text)), time


def ruff(root: Path, files: list[str]) -> Counter[tuple[str, str]]:
    """Its default rules, its import order and its line length."""
    command = ["ruff", "check", "--extend-select", "I,E501", "--output-format", "json", *files]
    found = json.loads(run(root, *command)[0]) if files else []
    return Counter((str(Path(f["filename"]).relative_to(root)), f["code"]) for f in found)


def changed_lines(old: Path, new: Path) -> int:
    """Added and removed, without the copy of the guard."""
    command = ["git", "diff", "--no-index", "--numstat", "--diff-filter=M", str(old), str(new)]
    rows = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return sum(int(count) for row in rows for count in row.split()[:2])


class Unguard(ast.NodeTransformer):
    """Takes out all that a fix may add."""

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        return node.body if GUARD.search(ast.unparse(node.items[0])) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.decorator_list = [d for d in node.decorator_list if ast.unparse(d) != "guarded"]
        return self.generic_visit(node)

    def visit_Import(self, node: ast.AST) -> None:
        return None

    visit_ImportFrom = visit_Import


def new_guards(old: ast.AST, new: ast.AST) -> Iterator[tuple[ast.With, Function | None]]:
    known = {ast.dump(node) for node in ast.walk(old) if isinstance(node, ast.With)}
    queue: list[tuple[ast.AST, Function | None]] = [(new, None)]
    for node, owner in queue:
        owner = node if isinstance(node, Function) else owner
        queue += [(child, owner) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.With) and ast.dump(node) not in known:
            yield from [(node, owner)] * bool(GUARD.search(ast.unparse(node.items[0])))


def certain(node: ast.AST, guard: ast.With) -> Iterator[str]:
    """The simple statements that have run, and the tests that have held, when the guard runs."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        block = getattr(node, name, [])
        for position, child in enumerate(block):
            if child.lineno <= guard.lineno <= child.end_lineno:
                if isinstance(node, ast.If):
                    yield ("if " if name == "body" else "unless ") + ast.unparse(node.test)
                for earlier in block[:position]:
                    if not hasattr(earlier, "body"):
                        yield ast.unparse(earlier)
                    elif isinstance(earlier, ast.If):
                        yield from _settled_by(earlier)
                yield from certain(child, guard) if child is not guard else ()


def _settled_by(branch: ast.If) -> Iterator[str]:
    """`if x is None:` that leaves, or that gives `x` a value."""
    test = ast.unparse(branch.test)
    leaves = isinstance(branch.body[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)
    assigned = (ast.unparse(each).partition(" = ")[0] for each in branch.body)
    if leaves or any(test == f"{name} is None" for name in assigned):
        yield f"unless {test}"


def doubts(path: Path, guard: ast.With, owner: Function | None) -> Iterator[str]:
    """Why the guard might raise, or might not switch."""
    found = GUARD.search(ast.unparse(guard.items[0]))
    assert found
    name, serves = found[1] or found[3], found[2]
    text = ast.unparse(owner) if owner else ""
    facts = "\n".join(certain(owner, guard)) if owner else ""
    params = [a for a in ast.walk(owner.args) if isinstance(a, ast.arg)] if owner else []
    hint = next((ast.unparse(a.annotation) for a in params if a.arg == name and a.annotation), "")
    t = rf"(?<![\w.]){name}"
    is_made = re.search(
        rf"{t} = torch\.\w+\(|{t}\.(contiguous|is_contiguous)\(|_like\({name}\b", facts
    )
    is_read = is_made or re.search(
        rf"{t}\.\w|(if|assert) .*{t} is not None|unless .*{t} is None", facts
    )
    if not is_read and (
        re.search(rf"{t}( is (not )?| ?= ?)None", text) or re.search("None|Opt", hint)
    ):
        yield f"`{name}` may be None"
    is_other = re.search(rf"isinstance\({name},|{t} = [A-Z]\w*[a-z]\w*\(", text)
    if not is_made and (
        is_other or (hint and not re.search(r"torch\.\w*Tensor|^Tensor|\[Tensor|Parameter", hint))
    ):
        yield f"`{name}` may be no tensor"
    words = {*re.findall(r"(?:torch\.|\.is_|')([a-z]+)\b", text), *re.split(r"[/_.]", str(path))}
    others = {BACKENDS[word] for word in words & BACKENDS.keys()} - {serves}
    if serves and others:
        yield f"it does not switch {' or '.join(sorted(others))}"


def audit(path: Path, old: bytes, new: bytes) -> tuple[int, list[str]]:
    before, after = ast.parse(old), ast.parse(new)
    guards = list(new_guards(before, after))
    found = [f"{path}:{g.lineno}: {why}" for g, owner in guards for why in doubts(path, g, owner)]
    if ast.dump(Unguard().visit(before)) != ast.dump(Unguard().visit(after)):
        found.append(f"{path}: more than devguard's or torch's guard was added")
    return len(guards), found


def measure(package: Path, root: Path, with_copy: bool) -> tuple[list[str], list[str]]:
    """A row of the table, and what the audit and ruff have against the fix."""
    shutil.copytree(package, root / package.name)
    if with_copy:
        vendor = [sys.executable, "-m", "devguard", "vendor", package.name]
        subprocess.run(vendor, cwd=root, check=True, capture_output=True)
    old = {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py")}
    before, check_time = check(root, package.name)
    files = sorted({each["path"] for each in before})
    lint = ruff(root, files)
    after, fix_time = check(root, "--fix", package.name)
    lint = ruff(root, files) - lint
    new = {path: data for path in old if (data := (root / path).read_bytes()) != old[path]}

    found, left = (sum(each["code"] == "DG001" for each in every) for every in (before, after))
    lines = changed_lines(package, root / package.name)
    audits = [audit(path, old[path], new[path]) for path in sorted(new)]
    faults = [fault for _, faults in audits for fault in faults]
    sites = [Counter((f["path"], f["code"]) for f in every) for every in (before, after)]
    lint = Counter({key: n for key, n in lint.items() if with_copy or key[1] != "E501"})
    faults += [f"{path}: a new {code}" for path, code in (*lint, *(sites[1] - sites[0]))]
    faults += [f"{f['path']}: a second run would fix more" for f in after if f["fixable"]]
    fixed = found - left
    row = [f"{found:,}", f"{fixed:,} ({fixed / max(found, 1):.1%})"]
    row += [f"{lines / max(fixed, 1):.1f}", f"{sum(n for n, _ in audits):,}"]
    return [*row, str(len(faults)), f"{fix_time / check_time:.1f}"], faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=RELEASES)
    parser.add_argument("--only", choices=["copy", "inline"])
    parser.add_argument("--keep", type=Path, help="a new folder for the fixed copies")
    args, faults = parser.parse_args(), list[str]()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # so that no worker's time is lost
    print("| Library | Guard | DG001 | Fixed | Lines a finding | `with` guards | Faults | Time |")
    print("| --- | --- | --: | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as scratch:
        for library in args.libraries:
            folders = source(library).iterdir() if "==" in library else [Path(library)]
            package = max(folders, key=lambda each: len(list(each.rglob("*.py")))).resolve()
            for style in [args.only] if args.only else ["copy", "inline"]:
                root = (args.keep or Path(scratch)).resolve() / f"{package.name}-{style}"
                row, more = measure(package, root, style == "copy")
                print("|", " | ".join([package.name, style, *row]), "|", flush=True)
                faults += more
    print("", *faults, sep="\n")


if __name__ == "__main__":
    main()
