"""Times `devguard check` against ast-grep, and Semgrep if it is installed, in one run.

pip install ".[lsp]" ast-grep-cli semgrep
python benchmarks/linter.py [releases] [warm] [server] [commands] [memory] [growth] [semgrep]
"""

import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from lsprotocol import types
from peers import package, source
from pygls.lsp.client import LanguageClient

HERE = Path(__file__).resolve().parent
VLLM = ("vllm==0.36.0", "vllm")
SGLANG = ("sglang==0.5.21", "sglang")
RELEASES = [
    VLLM,
    ("unsloth==2026.10.9", "unsloth"),
    ("fla-core==0.6.2", "fla"),
    # Nothing was tuned on these.
    SGLANG,
    ("torchao==0.18.0", "torchao"),
    ("liger-kernel==0.8.7", "liger_kernel"),
    ("transformers==5.27.1", "transformers"),
]
# Two files that launch, and between them one that much of the package lies below.
EDITED = {
    VLLM: [
        "model_executor/layers/mamba/ops/mamba_ssm.py",
        "model_executor/models/llama.py",
        "model_executor/layers/fused_moe/fused_moe.py",
    ],
    SGLANG: [
        "kernels/ops/attention/dsa/index_buf_accessor.py",
        "srt/models/llama.py",
        "kernels/ops/attention/flash_mla_sm120_triton.py",
    ],
}
GITIGNORE = ("pdm==2.30.1", "pdm/cli/templates")  # it ships GitHub's for Python projects
KERNEL = "import torch\nimport triton\n\n@triton.jit\ndef kernel(x):\n    pass\n\n"
REPEATS = 3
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


def memory_of(pid: int) -> float:
    """The MB of a process and all below it, with each shared page counted once. Linux only."""
    try:
        below = [p.read_text() for p in Path(f"/proc/{pid}/task").glob("*/children")]
        kilobytes = Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
    except OSError, IndexError:  # it has just ended
        return 0
    return int(kilobytes) / 1024 + sum(memory_of(int(each)) for each in " ".join(below).split())


def row(label: str, mine: float, theirs: float, memory: float) -> None:
    print(
        f"| {label} | {mine:.2f} | {theirs:.2f} | {mine / theirs:.3f} | {memory:.0f} |", flush=True
    )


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
    row(label, statistics.median(times), statistics.median(peer_times), memory)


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


def checkout(release: tuple[str, str], scratch: Path) -> Path:
    """The package, committed beside a real .gitignore, and with what that ignores."""
    root = scratch / f"{release[1]}-checkout"
    if not root.exists():
        tree = copy(release, root / release[1])
        shutil.copy(package(*GITIGNORE) / "default/.gitignore", root)
        subprocess.run([sys.executable, "-m", "compileall", "-qq", tree])
        git = ["git", "-C", root, "-c", "user.name=a", "-c", "user.email=a@example.com"]
        for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Release"]):
            subprocess.run([*git, *command], check=True)
        time.sleep(2)  # newer files are hashed, not trusted by their times
    run(check(root / release[1]))
    return root / release[1]


def warm(scratch: Path) -> None:
    for release, names in EDITED.items():
        tree = checkout(release, scratch)
        compare(f"{tree.name}, unchanged", check(tree), ast_grep(tree))
        for file in (tree / name for name in names):

            def edit(file: Path = file) -> None:
                file.write_bytes(b"# one more line\n" + file.read_bytes())

            compare(f"{tree.name}, {file.name} edited", check(tree), ast_grep(tree), edit)
            compare(f"the hook on {file.name}", check(file), ast_grep(tree), edit)


async def typing(file: Path, edits: int) -> tuple[float, float]:
    """The median wait for diagnostics, and the server's memory at the end."""
    client, published = LanguageClient("benchmark", "1"), asyncio.Queue[int | None]()
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(
        lambda params: published.put_nowait(params.version)
    )
    await client.start_io("devguard", "server")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
    client.initialized(types.InitializedParams())
    uri, text, waits = file.as_uri(), file.read_text(), []
    opened = types.TextDocumentItem(uri, "python", 0, text)
    client.text_document_did_open(types.DidOpenTextDocumentParams(opened))
    await published.get()
    for version in range(1, edits + 1):
        await asyncio.sleep(0.15 if version % 5 else 2)  # bursts of typing
        # A new statement in a function that launches, and every later line moves.
        line = re.search(r"^( +)\w+\[\w+\]\(", text, re.MULTILINE)
        text = f"{text[: line.start()]}{line[1]}step = {version}\n{text[line.start() :]}"
        document, start = types.VersionedTextDocumentIdentifier(version, uri), time.perf_counter()
        changes = [types.TextDocumentContentChangeWholeDocument(text)]
        client.text_document_did_change(types.DidChangeTextDocumentParams(document, changes))
        while await published.get() != version:
            pass
        waits.append(time.perf_counter() - start)
    memory = memory_of(client._server.pid)
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()
    return statistics.median(waits), memory


def server(scratch: Path) -> None:
    for release, names in EDITED.items():
        tree = checkout(release, scratch)
        for file in (tree / name for name in names[::2]):
            wait, memory = asyncio.run(typing(file, 40))
            row(f"the server on {file.name}", wait, run(ast_grep(tree))[0], memory)


def commands(scratch: Path) -> None:
    tree = checkout(VLLM, scratch)
    peer, edited = ast_grep(tree), tree / EDITED[VLLM][0]
    for flags in ("list", "check --statistics", "check --diff", "check --output-format json"):
        command: Command = ["devguard", *flags.split(), tree]
        compare(f"vllm, `{flags}`, cold", command, peer, lambda: forget(scratch))
        compare(f"vllm, `{flags}`, unchanged", command, peer)
    fixed = scratch / "fixed" / "vllm"
    compare("vllm, `--fix`, cold", check("-n", "--fix", fixed), peer, lambda: copy(VLLM, fixed))
    # One of vllm's files, a function to a cell, and 10 MB of output.
    parts = edited.read_text().split("\n\n\n")
    output = {"output_type": "stream", "name": "stdout", "text": ["x" * 99] * (10**5 // len(parts))}
    cells = [{"cell_type": "code", "source": part, "outputs": [output]} for part in parts]
    (scratch / "notebook").mkdir()
    (notebook := scratch / "notebook/a.ipynb").write_text(json.dumps({"cells": cells}, indent=1))
    script = shutil.copy(edited, scratch / "fixed")
    for flags in ([], ["--diff"]):
        label = " ".join(["a notebook against its code as a script", *flags])
        compare(label, check("-n", *flags, notebook), check("-n", *flags, script))


def memory(scratch: Path) -> None:
    """As on a machine with eight cores."""
    code = "from devguard.linter.driver import parallel; parallel.cores = lambda: 8\n"
    code += "from devguard.cli import main; main()"
    for release in EDITED:
        tree = copy(release, scratch / release[1])
        for flags in ([], ["--statistics"], ["--diff"]):
            command, peak = [sys.executable, "-c", code, "check", "-n", *flags, tree], 0.0
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            while child.poll() is None:
                peak = max(peak, memory_of(child.pid))
                time.sleep(0.1)
            label = " ".join([f"{tree.name}, cold, all of eight processes", *flags])
            print(f"| {label} | | | | {peak:.0f} |", flush=True)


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
        row(f"{make.__name__}: {size:,} against {size // 10:,}", large, small, memory)


def semgrep(scratch: Path) -> None:
    if not shutil.which("semgrep"):
        print("| Semgrep is not installed | | | | |")
        return
    for release in RELEASES[:3]:
        tree = copy(release, scratch / release[1])
        offline = ["--metrics=off", "--disable-version-check"]
        theirs, _ = run(["semgrep", "scan", *offline, "--config", HERE / "semgrep_rule.yml", tree])
        mine, memory = run(check("--no-cache", tree))
        row(f"{release[0]}, against Semgrep", mine, theirs, memory)


if __name__ == "__main__":
    every = releases, warm, server, commands, memory, growth, semgrep
    parts = {part.__name__: part for part in every}
    print("| Work | devguard, s | Other, s | Ratio | Peak MB |\n| --- | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DEVGUARD_CACHE_DIR"] = str(Path(scratch, "cache"))
        for name in ("PYTHONDONTWRITEBYTECODE", "DEVGUARD_TRACEBACK"):  # a crash must exit with 2
            os.environ.pop(name, None)
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
