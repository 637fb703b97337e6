"""What the roles of Hopper's kernel share: the ring of slots, and the order of their jobs."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from devguard.fp8.groups import count_tiles, read_tile
from devguard.fp8.matmul.schedule import assign, locate


class Ring(NamedTuple):
    a: Any
    b: Any
    a_scales: Any
    b_scales: Any
    full: Any
    empty: Any


class Work(NamedTuple):
    M: Any
    N: Any
    # M, or more if A is padded.
    a_rows: Any
    blocks: Any
    tiles_m: Any
    tiles_n: Any
    whole: Any
    splits: Any
    share: Any
    table_ptr: Any
    shares_ptr: Any


class Job(NamedTuple):
    expert: Any
    # It stores the rows from `top` up to `bottom` at most, but copies A's from `a_row`.
    top: Any
    bottom: Any
    a_row: Any
    left: Any
    # Its range of blocks.
    first: Any
    last: Any


@gluon.constexpr_function
def per_slot(buffers, barriers):
    """A slot has a buffer of A for each group of warps, and a scale of B for each 128 columns."""
    return buffers.shape[0] // barriers.shape[0]


@gluon.jit
def count_jobs(work):
    if work.table_ptr is None:
        jobs = work.whole + (work.tiles_m * work.tiles_n - work.whole) * work.splits
    else:
        gdc_wait()
        jobs = count_tiles(work.table_ptr, work.tiles_m) * work.tiles_n
    return jobs


@gluon.jit
def find_job(index, ring, work):
    TILE_M: gl.constexpr = per_slot(ring.a, ring.full) * ring.a.shape[1]
    SPLIT: gl.constexpr = work.shares_ptr is not None
    tile, first, last = assign(index, work.whole, work.splits, work.share, work.blocks, SPLIT)
    i, j = locate(tile, count_tiles(work.table_ptr, work.tiles_m), work.tiles_n)
    expert, top, bottom = read_tile(work.table_ptr, i, work.M, TILE_M)
    # Copying rows that do not exist is slow, so the last tile overlaps the one above it instead.
    a_row = gl.maximum(gl.minimum(top, work.a_rows - TILE_M), 0)
    last = gl.where(expert < 0, first, last)
    return Job(expert, top, bottom, a_row, j * ring.b.shape[1], first, last)


@gluon.jit
def scale_index(work, job, half):
    """Of B's scale for the first block of K, in this half of a job's columns."""
    n = gl.minimum(job.left + half * 128, work.N - 1)
    return (job.expert * ((work.N + 127) // 128) + n // 128) * work.blocks


@gluon.jit
def advance(slot, lap, ring):
    """The next slot. A barrier tells one time round the ring from the next by its parity, `lap`."""
    wraps = slot == ring.full.shape[0] - 1
    return gl.where(wraps, 0, slot + 1), lap ^ wraps.to(gl.int32)
