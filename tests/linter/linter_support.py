"""What the linter's tests share."""

import json
import os
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from devguard import cli

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "fixtures"
COMMAND = [sys.executable, "-m", "devguard"]
KERNEL = "import torch\nimport triton\n\n\n@triton.jit\ndef bump(x):\n    pass\n\n\n"
BARE = KERNEL + "def run(x: torch.Tensor):\n    bump[(1,)](x)\n"
BARE_ROW = 11
UNFIXABLE = KERNEL + "def vague(x):\n    return lambda: bump[(1,)](8)\n"
GUARD = 'with torch.cuda.device(x.device if x.device.type == "cuda" else -1):'


def notebook(*sources, language="python", **layout):
    """As Jupyter saves it. A source that starts with `# Title` is a Markdown cell."""
    output = {"name": "stdout", "output_type": "stream", "text": ['"source": ["é"]\n']}
    code = {"cell_type": "code", "execution_count": 1, "outputs": [output]}
    cells = [
        ({"cell_type": "markdown"} if source.startswith("# Title") else code)
        | {"metadata": {"source": 1.0e-5}, "source": source.rstrip("\n").splitlines(keepends=True)}
        for source in sources
    ]
    about = {"kernelspec": {"language": language, "name": "any"}}
    whole = {"cells": cells, "metadata": about, "nbformat": 4, "nbformat_minor": 4}
    return (json.dumps(whole, **{"indent": 1, "ensure_ascii": False} | layout) + "\n").encode()


def with_edits(text, edits):
    """Applies edits as the JSON output has them."""
    lines = text.split("\n")

    def offset(place):
        return sum(len(line) + 1 for line in lines[: place["row"] - 1]) + place["column"] - 1

    for each in reversed(edits):
        start, end = offset(each["location"]), offset(each["end_location"])
        text = text[:start] + each["content"] + text[end:]
    return text


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Project:
    def __init__(self, root, capture, feed):
        self.root, self.capture, self.feed = root, capture, feed

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())

    def configure(self, text):
        self.write({"pyproject.toml": "[tool.devguard]\n" + dedent(text)})

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def run(self, *arguments):
        status = cli.run([str(each) for each in arguments])
        sys.stdout.flush()
        out, err = self.capture.readouterr()
        return Outcome(status, out.decode(errors="replace"), err.decode())

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--output-format", "json").out)

    def findings(self, *arguments):
        """Each finding as (path, row, code)."""
        return [
            (os.path.relpath(each["filename"], self.root), each["location"]["row"], each["code"])
            for each in self.json("check", *arguments)
        ]

    def files(self, *arguments):
        return [path for path, _, _ in self.findings(*arguments)]

    def fixed(self, source):
        """What `--fix` makes of the code below a kernel named `bump`."""
        self.write({"ops.py": KERNEL + dedent(source)})
        self.run("--fix", "ops.py")
        return self.read("ops.py").removeprefix(KERNEL)
