"""What a way to multiply is chosen from, and what it must be able to do."""

from collections.abc import Callable
from typing import NamedTuple

from devguard.fp8.arguments import ceil_div

# Takes C, A, B, As and Bs, and fills C. All are `dense`, and the scales are float32.
Multiply = Callable[..., None]


class Problem(NamedTuple):
    M: int
    N: int
    K: int
    block_n: int
    block_k: int

    @property
    def blocks(self) -> int:
        """The number of scales along K."""
        return ceil_div(self.K, self.block_k)

    def tiles(self, tile_m: int, tile_n: int) -> tuple[int, int]:
        return ceil_div(self.M, tile_m), ceil_div(self.N, tile_n)

    def split(self, at_most: int) -> tuple[int, int]:
        """Cuts K into equal shares, none empty. Returns their number and the blocks in each."""
        share = ceil_div(self.blocks, at_most)
        return ceil_div(self.blocks, share), share
