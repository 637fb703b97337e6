"""Downloads the Python sources of PyPI releases into the ignored `.peers/` folder.

python benchmarks/peers.py unsloth==2026.10.9 vllm==0.36.0
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PEERS = Path(__file__).resolve().parent.parent / ".peers"


def source(release: str) -> Path:
    """The folder that holds the `.py` files and tuning tables of `name==version`."""
    folder = PEERS / release.replace("==", "-")
    if not folder.exists():
        PEERS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PEERS) as scratch:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps"]
            subprocess.run([*download, "--only-binary=:all:", "-d", scratch, release], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = [name for name in wheel.namelist() if name.endswith((".py", ".json"))]
                wheel.extractall(Path(scratch, "source"), wanted)
            Path(scratch, "source").rename(folder)
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(source(name))
