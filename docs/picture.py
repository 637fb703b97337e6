"""Draws the README's picture from a real run: python docs/picture.py"""

import io
import os
import re
import subprocess
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).resolve().parent
COMMAND = ["devguard", "check", "examples/"]

colour = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
run = subprocess.run(COMMAND, cwd=DOCS.parent, env=os.environ | colour, capture_output=True)
console = Console(record=True, width=92, file=io.StringIO())
console.print(Text.from_ansi(f"$ {' '.join(COMMAND)}\n{run.stdout.decode().rstrip()}"))
picture = console.export_svg(title="devguard", unique_id="devguard")
picture = picture.replace("<text ", '<text xml:space="preserve" ')
(DOCS / "finding.svg").write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL))
