"""Cuts groups of rows, one group for each expert, into tiles. All of it happens on the GPU."""

import triton
import triton.language as tl

from devguard.fp8.arguments import next_power_of_2


def most_tiles(rows: int, experts: int, height: int) -> int:
    """However the rows are shared out. Those after the last group make one more group."""
    groups = min(experts + 1, rows)
    return groups + (rows - groups) // height


def lanes_for(experts: int) -> int:
    """`find_tile`'s LANES."""
    return next_power_of_2(experts + 1)


@triton.jit
def find_tile(offsets_ptr, tile, rows, experts, HEIGHT: tl.constexpr, LANES: tl.constexpr):
    """A tile's expert, its first row and its group's end, and how many tiles there are.

    The rows after the last group have the expert -1. Past the last tile, both rows are 0.
    """
    group = tl.arange(0, LANES)
    start = tl.load(offsets_ptr + group - 1, mask=(group > 0) & (group <= experts), other=rows)
    end = tl.load(offsets_ptr + group, mask=group < experts, other=rows)
    # Offsets cannot be checked without waiting for them, so force them into order and range.
    start, end = tl.associative_scan((tl.where(group == 0, 0, start), end), 0, _larger)
    start, end = tl.minimum(start, rows), tl.minimum(end, rows)
    count = (tl.maximum(end - start, 0) + HEIGHT - 1) // HEIGHT
    place = tile - (tl.cumsum(count, 0) - count)
    mine = ((place >= 0) & (place < count)).to(tl.int32)
    expert = tl.where(group < experts, group, -1)
    return tl.reduce((mine * expert, mine * (start + place * HEIGHT), mine * end, count), 0, _add)


@triton.jit
def _larger(a, b, c, d):
    return tl.maximum(a, c), tl.maximum(b, d)


@triton.jit
def _add(a, b, c, d, e, f, g, h):
    return a + e, b + f, c + g, d + h


# A table of tiles holds `find_tile`'s four results for each.


@triton.jit
def write_tile(table_ptr, tile, found):
    for i in tl.static_range(4):
        tl.store(table_ptr + tile * 4 + i, found[i])


@triton.jit
def count_tiles(table_ptr, without_groups):
    if table_ptr is not None:
        without_groups = tl.load(table_ptr + 3)
    return without_groups


@triton.jit
def read_tile(table_ptr, tile, rows, HEIGHT: tl.constexpr):
    """The expert, the first row and the group's end. With no table, all rows are expert 0's."""
    if table_ptr is None:
        expert, top, bottom = tile * 0, tile * HEIGHT, rows
    else:
        entry = table_ptr + tile * 4
        expert, top, bottom = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return expert, top, bottom
