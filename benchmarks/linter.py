"""Times `devguard check` against ast-grep, and Semgrep if it is installed, in one run.

pip install ast-grep-cli semgrep
python benchmarks/linter.py [releases] [warm] [fix] [growth] [semgrep]
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from peers import source

HERE = Path(__file__).resolve().parent
VLLM = ("vllm==0.36.0", "vllm")
RELEASES = [
    VLLM,
    ("unsloth==2026.10.9", "unsloth"),
    ("fla-core==0.6.2", "fla"),
    # Nothing was tuned on these.
    ("torchao==0.18.0", "torchao"),
    ("liger-kernel==0.8.7", "liger_kernel"),
    ("transformers==5.27.1", "transformers"),
]
EDITED = [
    "model_executor/layers/mamba/ops/mamba_ssm.py",
    "model_executor/models/llama.py",
    "model_executor/layers/fused_moe/fused_moe.py",
]
KERNEL = "import torch\nimport triton\n\n@triton.jit\ndef kernel(x):\n    pass\n\n"
REPEATS = 5
Command = list[str | Path]


def run(command: Command) -> tuple[float, float]:
    """Wall seconds, and the largest process's peak memory in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1):
        sys.exit(f"exit status {child.returncode}: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def ast_grep(tree: Path) -> Command:
    return ["ast-grep", "scan", "--rule", HERE / "ast_grep_rule.yml", tree]


def check(*arguments: str | Path) -> Command:
    return ["devguard", "check", *arguments]


def compare(label: str, ours: Command, peer: Command, before: Callable[[], object] = int) -> None:
    """The two take turns, so that both meet the same load."""
    times, peer_times, memory = [], [], 0.0
    for _ in range(REPEATS):
        before()
        seconds, peak = run(ours)
        times.append(seconds)
        memory = max(memory, peak)
        peer_times.append(run(peer)[0])
    mine, theirs = statistics.median(times), statistics.median(peer_times)
    print(
        f"| {label} | {mine:.2f} | {theirs:.2f} | {mine / theirs:.2f} | {memory:.0f} |", flush=True
    )


def copy(release: tuple[str, str], target: Path) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    ignore = shutil.ignore_patterns("*.json")
    return Path(shutil.copytree(source(release[0]) / release[1], target, ignore=ignore))


def releases(scratch: Path) -> None:
    for release in RELEASES:
        tree = copy(release, scratch / release[1])
        compare(f"{release[0]}, cold", check(tree), ast_grep(tree), lambda: forget(scratch))


def forget(scratch: Path) -> None:
    shutil.rmtree(scratch / "cache", ignore_errors=True)


def warm(scratch: Path) -> None:
    tree = copy(VLLM, scratch / "vllm")
    time.sleep(2)  # newer files are hashed, not trusted by their times
    run(check(tree))
    compare("vllm, unchanged", check(tree), ast_grep(tree))
    for name in EDITED:
        file = tree / name

        def edit(file: Path = file) -> None:
            file.write_bytes(b"# one more line\n" + file.read_bytes())

        compare(f"vllm, {file.name} edited", check(tree), ast_grep(tree), edit)
        compare(f"the hook on {file.name}", check(file), ast_grep(tree), edit)


def fix(scratch: Path) -> None:
    tree, twin = scratch / "fixed" / "vllm", copy(VLLM, scratch / "vllm")
    fixing, checking = check("--no-cache", "--fix", tree), check("--no-cache", twin)
    compare("vllm, `--fix` against a cold check", fixing, checking, lambda: copy(VLLM, tree))


def growth(scratch: Path) -> None:
    def copies(size: int, folder: Path) -> None:
        for number in range(size):
            copy(VLLM, folder / f"copy-{number}" / "vllm")

    def launches(size: int, folder: Path) -> None:
        body = "def run_{}(x: torch.Tensor):\n    kernel[(1,)](x)\n\n"
        (folder / "many.py").write_text(KERNEL + "".join(map(body.format, range(size))))

    def one_function(size: int, folder: Path) -> None:
        body = "def run(x: torch.Tensor):\n" + "    kernel[(1,)](x)\n" * size
        (folder / "long.py").write_text(KERNEL + body)

    def chain(size: int, folder: Path) -> None:
        links = [f"def step_{n + 1}(x):\n    step_{n}(x)\n\n" for n in range(size)]
        first = "def step_0(x):\n    kernel[(1,)](x)\n\n"
        (folder / "chain.py").write_text(KERNEL + first + "".join(links))

    jobs = [(copies, 10), (launches, 10_000), (one_function, 10_000), (chain, 2_000)]
    for make, size in jobs:
        results = []
        for each in (size // 10, size):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                make(each, Path(folder))
                results.append(run(check("--no-cache", folder)))
        (small, _), (large, memory) = results
        label = f"{make.__name__}: {size:,} against {size // 10:,}"
        print(f"| {label} | {large:.2f} | {small:.2f} | {large / small:.2f} | {memory:.0f} |")


def semgrep(scratch: Path) -> None:
    if not shutil.which("semgrep"):
        print("| Semgrep is not installed | | | | |")
        return
    for release in RELEASES[:3]:
        tree = copy(release, scratch / release[1])
        offline = ["--metrics=off", "--disable-version-check"]
        theirs, _ = run(["semgrep", "scan", *offline, "--config", HERE / "semgrep_rule.yml", tree])
        mine, memory = run(check("--no-cache", tree))
        label = f"{release[0]}, against Semgrep"
        print(f"| {label} | {mine:.2f} | {theirs:.2f} | {mine / theirs:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (releases, warm, fix, growth, semgrep)}
    print("| Work | devguard, s | Other, s | Ratio | Peak MB |\n| --- | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DEVGUARD_CACHE_DIR"] = str(Path(scratch, "cache"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
