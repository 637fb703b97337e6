"""What a way to multiply is chosen from, and what it must be able to do."""

from collections.abc import Callable
from typing import NamedTuple

from devguard.fp8.arguments import ceil_div
from devguard.fp8.groups import most_tiles

# Takes C, A, B, As, Bs, a bias or None, and a table of tiles or None, and fills C. All are
# `dense`. As is float32, and Bs is as `dense_scales` gives it.
Multiply = Callable[..., None]


class Way(NamedTuple):
    """A way to multiply, and what the kernel that quantises A needs to know about it."""

    multiply: Multiply
    tile_m: int = 1
    # It begins with this many rows of B, at every `share`th block. 0 if not worth fetching early.
    first_rows: int = 0
    share: int = 0


class Problem(NamedTuple):
    M: int
    N: int
    K: int
    block_n: int
    block_k: int
    # B's scales do not change along K: there is one for each `block_n` rows.
    by_row: bool = False
    # How many matrices B stacks, each for a group of A's rows. 0 if there are no groups.
    experts: int = 0
    # A is the layer's own: it has at least a tile's rows, and its scales lie block by block.
    prepared: bool = False

    @property
    def blocks(self) -> int:
        """The number of A's scales along K."""
        return ceil_div(self.K, self.block_k)

    @property
    def a_scale_strides(self) -> tuple[int, int]:
        """From row to row, and from block to block."""
        return (1, ceil_div(self.M, 4) * 4) if self.prepared else (self.blocks, 1)

    def tiles(self, tile_m: int, tile_n: int) -> tuple[int, int]:
        """Down and across. With groups, the first is the most that there can be."""
        M, experts = self.M, self.experts
        down = most_tiles(M, experts, tile_m) if experts else ceil_div(M, tile_m)
        return down, ceil_div(self.N, tile_n)
