"""The matmul for Hopper and 128 x 128 blocks, in Gluon, Triton's lower-level language.

One program stays on each processor and works through tiles of C. Its warps have fixed roles, and
meet in a ring of slots in shared memory, each of which holds one block of K:

    one warp copies A and B    --full-->    four warps for each 64 rows multiply,
    two warps copy the scales  <--empty--   then scale and add in float32

While one group of four scales its product, the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.matmul.schedule import locate

# Renamed after Triton 3.6.
_copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_copy_values = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit(do_not_specialize=["M", "blocks", "tiles_m", "tiles_n", "splits", "share"])
def hopper_kernel(
    c_ptr,
    a_tiles,
    b_tiles,
    a_scales_ptr,
    b_scales_ptr,
    M,
    N,
    blocks,
    tiles_m,
    tiles_n,
    splits,
    share,
    STAGES: gl.constexpr,
):
    TILE_M: gl.constexpr = a_tiles.block_type.shape[0]
    TILE_N: gl.constexpr = b_tiles.block_type.shape[0]
    GROUPS: gl.constexpr = TILE_M // 64
    B_SCALES: gl.constexpr = (TILE_N + 127) // 128
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    a = gl.allocate_shared_memory(a_tiles.dtype, [STAGES, TILE_M, 128], a_tiles.layout)
    b = gl.allocate_shared_memory(b_tiles.dtype, [STAGES, TILE_N, 128], b_tiles.layout)
    a_scales = gl.allocate_shared_memory(gl.float32, [STAGES * GROUPS, 64], PLAIN)
    b_scales = gl.allocate_shared_memory(gl.float32, [STAGES * B_SCALES, 1], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        # One arrival for the tiles, and one from each thread that copies scales.
        mbarrier.init(full.index(slot), count=1 + 64)
        mbarrier.init(empty.index(slot), count=GROUPS)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()

    ring = (a, b, a_scales, b_scales, full, empty)
    work = (M, N, blocks, tiles_m, tiles_n, splits, share)
    # The lists give the warps and the registers of every role but the first.
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, work, c_ptr, 0)),
                (_copy_tiles, (ring, work, a_tiles, b_tiles)),
                (_copy_scales, (ring, work, a_scales_ptr, b_scales_ptr)),
            ],
            [1, 2],
            [40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, work, c_ptr, 0)),
                (_multiply, (ring, work, c_ptr, 1)),
                (_copy_tiles, (ring, work, a_tiles, b_tiles)),
                (_copy_scales, (ring, work, a_scales_ptr, b_scales_ptr)),
            ],
            [4, 1, 2],
            [232, 40, 40],
        )


@gluon.jit
def _jobs(work):
    _, _, _, tiles_m, tiles_n, splits, _ = work
    return tiles_m * tiles_n * splits


@gluon.jit
def _job(job, ring, work):
    """A job's first row and column, which share of K it takes, and that share's range of blocks."""
    M, _, blocks, tiles_m, tiles_n, splits, share = work
    TILE_M: gl.constexpr = ring[0].shape[1]
    TILE_N: gl.constexpr = ring[1].shape[1]
    i, j, split = locate(job, tiles_m, tiles_n, splits)
    # Copying rows that do not exist is slow, so the last tile overlaps the one above it instead.
    # Both store the same values there.
    top = gl.maximum(gl.minimum(i * TILE_M, M - TILE_M), 0)
    first = split * share
    return top, j * TILE_N, split, first, gl.minimum(first + share, blocks)


@gluon.jit
def _advance(slot, lap, STAGES: gl.constexpr):
    """The next slot. A barrier tells one time round the ring from the next by its parity, `lap`."""
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), lap ^ wraps.to(gl.int32)


@gluon.jit
def _copy_tiles(ring, work, a_tiles, b_tiles):
    a, b, _, _, full, empty = ring
    slot, lap = gl.to_tensor(0), gl.to_tensor(1)  # on the first lap, every slot is empty
    for job in range(gl.program_id(0), _jobs(work), gl.num_programs(0)):
        top, left, _split, first, last = _job(job, ring, work)
        for block in range(first, last):
            mbarrier.wait(empty.index(slot), lap)
            mbarrier.expect(full.index(slot), a_tiles.block_type.nbytes + b_tiles.block_type.nbytes)
            # What lies outside a matrix is read as zero.
            _copy_tile(b_tiles, [left, block * 128], full.index(slot), b.index(slot))
            _copy_tile(a_tiles, [top, block * 128], full.index(slot), a.index(slot))
            slot, lap = _advance(slot, lap, full.shape[0])


@gluon.jit
def _copy_scales(ring, work, a_scales_ptr, b_scales_ptr):
    _, _, a_scales, b_scales, full, empty = ring
    GROUPS: gl.constexpr = a_scales.shape[0] // full.shape[0]
    B_SCALES: gl.constexpr = b_scales.shape[0] // full.shape[0]
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [2], [0])
    M, N, blocks = work[0], work[1], work[2].to(gl.int64)
    slot, lap = gl.to_tensor(0), gl.to_tensor(1)
    for job in range(gl.program_id(0), _jobs(work), gl.num_programs(0)):
        top, left, _split, first, last = _job(job, ring, work)
        for block in range(first, last):
            mbarrier.wait(empty.index(slot), lap)
            for i in gl.static_range(GROUPS):
                m = gl.minimum(top + i * 64 + gl.arange(0, 64, LANES), M - 1)
                _copy_values(a_scales.index(slot * GROUPS + i), a_scales_ptr + m * blocks + block)
            for j in gl.static_range(B_SCALES):
                n = gl.minimum(left + j * 128 + gl.arange(0, 1, LANES), N - 1) // 128
                _copy_values(b_scales.index(slot * B_SCALES + j), b_scales_ptr + n * blocks + block)
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            slot, lap = _advance(slot, lap, full.shape[0])


@gluon.jit
def _multiply(ring, work, c_ptr, GROUP: gl.constexpr):
    """Computes 64 rows of each tile. A tile 256 wide is taken in halves, to fit the registers."""
    a, b, a_scales, b_scales, full, empty = ring
    M, N = work[0], work[1]
    STAGES: gl.constexpr = full.shape[0]
    GROUPS: gl.constexpr = a_scales.shape[0] // STAGES
    B_SCALES: gl.constexpr = b_scales.shape[0] // STAGES
    WIDTH: gl.constexpr = b.shape[1] // B_SCALES
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    ROWS: gl.constexpr = gl.SliceLayout(1, MMA)
    slot, lap = gl.to_tensor(0), gl.to_tensor(0)
    for job in range(gl.program_id(0), _jobs(work), gl.num_programs(0)):
        top, left, split, first, last = _job(job, ring, work)
        zeros = gl.zeros([64, WIDTH], gl.float32, MMA)
        total, second_total = zeros, zeros
        for block in range(first, last):
            mbarrier.wait(full.index(slot), lap)
            rows = a.index(slot).slice(GROUP * 64, 64)
            pending = _start_product(rows, b.index(slot).slice(0, WIDTH), zeros)
            # Releasing a slot synchronises the four warps, so do it while the tensor cores work.
            _release_previous(empty, slot, block > first)
            a_scale = a_scales.index(slot * GROUPS + GROUP).load(ROWS)
            scale = a_scale * b_scales.index(slot * B_SCALES).load(ROWS)
            second_scale = a_scale * b_scales.index(slot * B_SCALES + B_SCALES - 1).load(ROWS)
            product = warpgroup_mma_wait(0, deps=[pending])
            total = _add_scaled(total, product, scale)
            if B_SCALES == 2:
                pending = _start_product(rows, b.index(slot).slice(WIDTH, WIDTH), product)
                product = warpgroup_mma_wait(0, deps=[pending])
                second_total = _add_scaled(second_total, product, second_scale)
            slot, lap = _advance(slot, lap, STAGES)
        _release_previous(empty, slot, True)
        share_ptr = c_ptr + split.to(gl.int64) * M * N
        _store(share_ptr, total, top + GROUP * 64, left, M, N)
        if B_SCALES == 2:
            _store(share_ptr, second_total, top + GROUP * 64, left + WIDTH, M, N)


@gluon.jit
def _start_product(a, b, registers):
    return warpgroup_mma(a, b.permute((1, 0)), registers, use_acc=False, is_async=True)


@gluon.jit
def _add_scaled(total, product, scale):
    # As plain arithmetic this would be moved past the next product, and registers would spill.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [product, scale[:, None], total],
        dtype=gl.float32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _release_previous(empty, slot, condition):
    previous = gl.where(slot == 0, empty.shape[0] - 1, slot - 1)
    mbarrier.arrive(empty.index(previous), pred=condition)


@gluon.jit
def _store(c_ptr, total, top, left, M, N):
    WIDTH: gl.constexpr = total.shape[1]
    c = total.to(c_ptr.dtype.element_ty)
    if c.dtype.primitive_bitwidth == 16:
        # A thread holds pairs of neighbours, too few bytes for an efficient store. Make it eights.
        c = gl.convert_layout(
            c, gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
        )
    m = top + gl.arange(0, 64, gl.SliceLayout(1, c.type.layout))[:, None]
    n = left + gl.arange(0, WIDTH, gl.SliceLayout(0, c.type.layout))[None, :]
    gl.store(c_ptr + m.to(gl.int64) * N + n, c, mask=(m < M) & (n < N))
