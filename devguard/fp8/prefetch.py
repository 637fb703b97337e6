"""A hint that brings memory into the L2 cache of an NVIDIA GPU."""

import triton
import triton.language as tl

# About what an H100 could read while one kernel ends and the next starts. More of a weight than
# this, asked for early, would only hold up reads that are needed sooner.
PREFETCHED_BYTES = 4 << 20


@triton.jit
def prefetch(ptrs):
    """It changes no result, so it may come before `gdc_wait`."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [ptrs], dtype=tl.int32, is_pure=False, pack=1
    )
