"""What differs between the releases of Gluon, Triton's lower-level language."""

import sys

from triton.experimental import gluon
from triton.experimental.gluon.language import BlockedLayout
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# Renamed after Triton 3.6.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
load_values = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# Triton 3.9's C++ never releases Gluon's layout classes. Through their functions' globals they keep
# its builder alive, and nanobind prints a screenful of "leaked" lines at exit. Python breaks that
# chain if the modules themselves are still referred to by then: it empties their globals.
BlockedLayout.modules_to_empty_at_exit = [
    module for name, module in sys.modules.copy().items() if name.startswith(gluon.__name__)
]
