"""How the matmul kernels order their work: tiles within a launch, and one launch after another."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def tile_position(tile, tiles_m, tiles_n, GROUP: tl.constexpr):
    """Walks down GROUP rows of tiles before moving right, so that neighbours share the L2 cache."""
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    rest = tile % (GROUP * tiles_n)
    return first + rest % height, rest // height


@triton.jit
def await_earlier_kernels():
    """Must precede every access to global memory in a kernel launched with `launch_pdl`.

    Such a kernel may start while the one before it is still running, which hides its set-up.
    """
    gdc_wait()
    gdc_launch_dependents()
