"""Downloads the Python sources of PyPI releases into the ignored `.peers/` folder.

python benchmarks/peers.py unsloth==2026.10.9 vllm==0.36.0
"""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

PEERS = Path(__file__).resolve().parent.parent / ".peers"


def source(release: str) -> Path:
    """The folder that holds the `.py` files and tuning tables of `name==version`."""
    return _unpack(release, "", lambda name: name.endswith((".py", ".json")))


def package(release: str, path: str) -> Path:
    """The folder `path` of a release's wheel, with its binaries and headers."""
    suffix = "-" + Path(path).name
    return _unpack(release, suffix, lambda name: name.startswith(path + "/")) / path


def _unpack(release: str, suffix: str, is_wanted: Callable[[str], bool]) -> Path:
    folder = PEERS / (release.replace("==", "-") + suffix)
    if not folder.exists():
        PEERS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PEERS) as scratch:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps"]
            # Nothing is installed, and peers are slow to allow a new Python.
            download += ["--only-binary=:all:", "--ignore-requires-python"]
            subprocess.run([*download, "-d", scratch, release], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(Path(scratch, "source"), filter(is_wanted, wheel.namelist()))
            Path(scratch, "source").rename(folder)
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(source(name))
