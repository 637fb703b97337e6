"""The matmul for Hopper and blocks of 128, in Gluon, Triton's lower-level language.

One program stays on each processor and works through jobs, which are tiles of C. Its warps have
fixed roles, and meet in a ring of slots in shared memory, each of which holds one block of K:

    one warp copies A and B    --full-->    four warps for each 64 rows multiply,
    two warps copy the scales  <--empty--   then scale and add in float32

This file sets the roles up and holds the two that copy. `hopper_multiply.py` has the third.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.gluon_releases import load_tile, load_values
from devguard.fp8.matmul.hopper_multiply import multiply
from devguard.fp8.matmul.hopper_ring import (
    Ring,
    Work,
    advance,
    count_jobs,
    find_job,
    per_slot,
    scale_index,
)


@gluon.jit(
    do_not_specialize=[
        *("M", "a_rows", "blocks", "row_stride", "block_stride"),
        *("tiles_m", "tiles_n", "whole", "splits", "share"),
    ]
)
def hopper_kernel(
    c_ptr,
    shares_ptr,
    a_tiles,
    b_tiles,
    a_scales_ptr,
    b_scales_ptr,
    bias_ptr,
    table_ptr,
    M,
    N,
    a_rows,
    blocks,
    row_stride,
    block_stride,
    tiles_m,
    tiles_n,
    whole,
    splits,
    share,
    BLOCK_N: gl.constexpr,
    BY_ROW: gl.constexpr,
    TILE_M: gl.constexpr,
    STAGES: gl.constexpr,
):
    ROWS: gl.constexpr = a_tiles.block_type.shape[0]
    TILE_N: gl.constexpr = b_tiles.block_type.shape[0]
    GROUPS: gl.constexpr = TILE_M // ROWS
    HALVES: gl.constexpr = (TILE_N + 127) // 128
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    gdc_launch_dependents()
    ring = Ring(
        gl.allocate_shared_memory(a_tiles.dtype, [STAGES * GROUPS, ROWS, 128], a_tiles.layout),
        gl.allocate_shared_memory(b_tiles.dtype, [STAGES, TILE_N, 128], b_tiles.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES * GROUPS, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES * HALVES, 1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    work = Work(M, N, a_rows, blocks, tiles_m, tiles_n, whole, splits, share, table_ptr, shares_ptr)
    for slot in gl.static_range(STAGES):
        # One arrival for the tiles, and one from each thread that copies scales.
        mbarrier.init(ring.full.index(slot), count=1 + 64)
        mbarrier.init(ring.empty.index(slot), count=GROUPS)
    fence_async_shared()

    results = (c_ptr, b_scales_ptr, bias_ptr)
    scales = (a_scales_ptr, b_scales_ptr, row_stride, block_stride)
    # The lists give the warps and the registers of every role but the first.
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, 0, BLOCK_N, BY_ROW)),
                (_copy_tiles, (ring, work, a_tiles, b_tiles)),
                (_copy_scales, (ring, work, scales, BY_ROW)),
            ],
            [1, 2],
            [40, 40],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, 0, BLOCK_N, BY_ROW)),
                (multiply, (ring, work, results, 1, BLOCK_N, BY_ROW)),
                (_copy_tiles, (ring, work, a_tiles, b_tiles)),
                (_copy_scales, (ring, work, scales, BY_ROW)),
            ],
            [4, 1, 2],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, 0, BLOCK_N, BY_ROW)),
                (multiply, (ring, work, results, 1, BLOCK_N, BY_ROW)),
                (multiply, (ring, work, results, 2, BLOCK_N, BY_ROW)),
                (_copy_tiles, (ring, work, a_tiles, b_tiles)),
                (_copy_scales, (ring, work, scales, BY_ROW)),
            ],
            [4, 4, 1, 2],
            [160, 160, 32, 32],
        )


@gluon.jit
def _copy_tiles(ring, work, a_tiles, b_tiles):
    ROWS: gl.constexpr = ring.a.shape[1]
    GROUPS: gl.constexpr = per_slot(ring.a, ring.full)
    slot, lap = gl.to_tensor(0), gl.to_tensor(1)  # on the first lap, every slot is empty
    for index in range(gl.program_id(0), count_jobs(work), gl.num_programs(0)):
        job = find_job(index, ring, work)
        b_row = job.expert * work.N + job.left
        gdc_wait()
        for block in range(job.first, job.last):
            full = ring.full.index(slot)
            mbarrier.wait(ring.empty.index(slot), lap)
            mbarrier.expect(full, GROUPS * a_tiles.block_type.nbytes + b_tiles.block_type.nbytes)
            # What lies outside a matrix is read as zero.
            load_tile(b_tiles, [b_row, block * 128], full, ring.b.index(slot))
            for i in gl.static_range(GROUPS):
                a_row = job.a_row + i * ROWS
                load_tile(a_tiles, [a_row, block * 128], full, ring.a.index(slot * GROUPS + i))
            slot, lap = advance(slot, lap, ring)


@gluon.jit
def _copy_scales(ring, work, scales, BY_ROW: gl.constexpr):
    a_scales_ptr, b_scales_ptr, row_stride, block_stride = scales
    ROWS: gl.constexpr = ring.a_scales.shape[1]
    GROUPS: gl.constexpr = per_slot(ring.a, ring.full)
    HALVES: gl.constexpr = per_slot(ring.b_scales, ring.full)
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [2], [0])
    # The least that can be copied is four bytes, so a narrower scale comes with its neighbours.
    PER_WORD: gl.constexpr = 32 // b_scales_ptr.dtype.element_ty.primitive_bitwidth
    words_ptr = b_scales_ptr.to(gl.pointer_type(gl.int32)) + gl.zeros([1], gl.int32, LANES)
    slot, lap = gl.to_tensor(0), gl.to_tensor(1)
    for index in range(gl.program_id(0), count_jobs(work), gl.num_programs(0)):
        job = find_job(index, ring, work)
        gdc_wait()
        for block in range(job.first, job.last):
            mbarrier.wait(ring.empty.index(slot), lap)
            for i in gl.static_range(GROUPS):
                m = gl.minimum(job.a_row + i * ROWS + gl.arange(0, ROWS, LANES), work.M - 1)
                offset = m * row_stride + block * block_stride
                load_values(ring.a_scales.index(slot * GROUPS + i), a_scales_ptr + offset)
            if not BY_ROW:
                for j in gl.static_range(HALVES):
                    word = (scale_index(work, job, j) + block) // PER_WORD
                    load_values(ring.b_scales.index(slot * HALVES + j), words_ptr + word)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
            slot, lap = advance(slot, lap, ring)
