"""The role in Hopper's kernel that multiplies, scales and stores.

The tensor cores take 64 rows on the left. A tile with fewer rows is therefore computed transposed,
with B on the left. A tile 256 wide is taken in halves, to fit the registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from devguard.fp8.formats import widen_scale
from devguard.fp8.matmul.hopper_ring import advance, count_jobs, find_job, per_slot, scale_index
from devguard.fp8.matmul.schedule import finish
from devguard.fp8.prefetch import prefetch


@gluon.jit
def multiply(ring, work, results, GROUP: gl.constexpr, BLOCK_N: gl.constexpr, BY_ROW: gl.constexpr):
    """Computes up to 64 rows of each tile."""
    ROWS: gl.constexpr = ring.a_scales.shape[1]
    GROUPS: gl.constexpr = per_slot(ring.a, ring.full)
    WIDTH: gl.constexpr = min(ring.b.shape[1], 128)
    WIDE: gl.constexpr = ring.b.shape[1] > 128
    LEFT: gl.constexpr = WIDTH if ROWS < 64 else ROWS
    RIGHT: gl.constexpr = ROWS if ROWS < 64 else WIDTH
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, RIGHT, 32])
    _, b_scales_ptr, bias_ptr = results
    SCALE: gl.constexpr = None if BY_ROW else b_scales_ptr.dtype.element_ty
    slot, lap = gl.to_tensor(0), gl.to_tensor(0)
    for index in range(gl.program_id(0), count_jobs(work), gl.num_programs(0)):
        job = find_job(index, ring, work)
        if bias_ptr is not None:
            n = job.left + gl.arange(0, ring.b.shape[1], gl.BlockedLayout([1], [32], [4], [0]))
            prefetch(bias_ptr + gl.minimum(n, work.N - 1))
        gdc_wait()
        zeros = gl.zeros([LEFT, RIGHT], gl.float32, MMA)
        total, second_total = zeros, zeros
        start = job.first
        # If none of these rows is the job's, the slots must still be passed on.
        row = job.a_row + GROUP * 64
        if GROUPS > 1 and (row >= job.bottom) | (row + 64 <= job.top):
            for block in range(job.first, job.last):
                mbarrier.wait(ring.full.index(slot), lap)
                _release_previous(ring, slot, block > job.first)
                slot, lap = advance(slot, lap, ring)
            start = job.last
        scales, second_scales = scale_index(work, job, 0), scale_index(work, job, 1)

        if GROUPS < 3 and not WIDE:
            # There are registers for two products, so scale one while the other is computed.
            for block in range(start, job.last - 1, 2):
                mbarrier.wait(ring.full.index(slot), lap)
                pending = _start_product(ring, slot, GROUP, 0, zeros)
                _release_previous(ring, slot, block > job.first)
                scale = _scale(ring, slot, GROUP, 0, scales + block, MMA, SCALE)
                slot, lap = advance(slot, lap, ring)
                mbarrier.wait(ring.full.index(slot), lap)
                next_pending = _start_product(ring, slot, GROUP, 0, zeros)
                next_scale = _scale(ring, slot, GROUP, 0, scales + block + 1, MMA, SCALE)
                total = _add_scaled(total, warpgroup_mma_wait(1, deps=[pending]), scale)
                _release_previous(ring, slot, True)
                total = _add_scaled(total, warpgroup_mma_wait(0, deps=[next_pending]), next_scale)
                slot, lap = advance(slot, lap, ring)
            start = job.last - (job.last - start) % 2
        for block in range(start, job.last):
            mbarrier.wait(ring.full.index(slot), lap)
            pending = _start_product(ring, slot, GROUP, 0, zeros)
            # Releasing a slot synchronises the four warps, so do it while the tensor cores work.
            _release_previous(ring, slot, block > job.first)
            scale = _scale(ring, slot, GROUP, 0, scales + block, MMA, SCALE)
            if WIDE:
                second_scale = _scale(ring, slot, GROUP, 1, second_scales + block, MMA, SCALE)
            product = warpgroup_mma_wait(0, deps=[pending])
            total = _add_scaled(total, product, scale)
            if WIDE:
                pending = _start_product(ring, slot, GROUP, 1, product)
                product = warpgroup_mma_wait(0, deps=[pending])
                second_total = _add_scaled(second_total, product, second_scale)
            slot, lap = advance(slot, lap, ring)
        _release_previous(ring, slot, job.last > job.first)

        totals = (total, second_total)
        for half in gl.static_range(1 + WIDE):
            piece = gl.permute(totals[half], (1, 0)) if ROWS < 64 else totals[half]
            _store(ring, work, results, index, job, piece, GROUP * 64, half * 128, BLOCK_N, BY_ROW)


@gluon.jit
def _start_product(ring, slot, GROUP: gl.constexpr, HALF: gl.constexpr, registers):
    a, b = ring.a.index(slot * per_slot(ring.a, ring.full) + GROUP), ring.b.index(slot)
    if a.shape[0] < 64:
        left, right = b, a
    else:
        left, right = a, b.slice(HALF * 128, registers.shape[1])
    return warpgroup_mma(left, right.permute((1, 0)), registers, use_acc=False, is_async=True)


@gluon.jit
def _scale(
    ring,
    slot,
    GROUP: gl.constexpr,
    HALF: gl.constexpr,
    index,
    MMA: gl.constexpr,
    SCALE: gl.constexpr,
):
    """A's scales times B's, whose type is SCALE and whose place among all of B's is `index`."""
    AXIS: gl.constexpr = 0 if ring.a.shape[1] < 64 else 1
    ROWS: gl.constexpr = gl.SliceLayout(AXIS, MMA)
    scale = ring.a_scales.index(slot * per_slot(ring.a, ring.full) + GROUP).load(ROWS)
    if SCALE is not None:
        BITS: gl.constexpr = SCALE.primitive_bitwidth
        word = ring.b_scales.index(slot * per_slot(ring.b_scales, ring.full) + HALF).load(ROWS)
        if BITS < 32:
            word = (word >> (index * BITS & 31)).to(gl.uint16 if BITS == 16 else gl.uint8)
        scale *= widen_scale(word.to(SCALE, bitcast=True))
    return gl.expand_dims(scale, AXIS)


@gluon.jit
def _add_scaled(total, product, scale):
    # As plain arithmetic this would be moved past the next product, and registers would spill.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [product, scale, total],
        dtype=gl.float32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _release_previous(ring, slot, condition):
    previous = gl.where(slot == 0, ring.empty.shape[0] - 1, slot - 1)
    mbarrier.arrive(ring.empty.index(previous), pred=condition)


@gluon.jit
def _store(
    ring,
    work,
    results,
    index,
    job,
    total,
    ROW: gl.constexpr,
    COLUMN: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BY_ROW: gl.constexpr,
):
    """`total` is the part of a job's tile that starts at ROW and COLUMN."""
    c_ptr, b_scales_ptr, bias_ptr = results
    WIDTH: gl.constexpr = total.shape[1]
    if work.shares_ptr is not None and index >= work.whole:
        m, column, mine = _cells(total, job, ROW, COLUMN)
        row = (index - work.whole) * per_slot(ring.a, ring.full) * ring.a.shape[1] + m - job.top
        gl.store(work.shares_ptr + row * ring.b.shape[1] + column, total, mask=mine)
    else:
        n = job.left + _cells(total, job, ROW, COLUMN)[1]
        c = finish(total, n, work.N, job.expert, b_scales_ptr, bias_ptr, BLOCK_N, BY_ROW)
        c = c.to(c_ptr.dtype.element_ty)
        if c.dtype.primitive_bitwidth == 16:
            # A thread holds too few neighbours for an efficient store. Make it eights.
            c = gl.convert_layout(
                c, gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
            )
        _store_result(c_ptr, work.N, job, c, ROW, COLUMN)


@gluon.jit
def _store_result(c_ptr, N, job, c, ROW: gl.constexpr, COLUMN: gl.constexpr):
    m, column, mine = _cells(c, job, ROW, COLUMN)
    n = job.left + column
    gl.store(c_ptr + m.to(gl.int64) * N + n, c, mask=mine & (n < N))


@gluon.jit
def _cells(values, job, ROW: gl.constexpr, COLUMN: gl.constexpr):
    """In the layout of `values`: rows of C, columns of the tile, and which rows are the job's."""
    m = job.a_row + ROW + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))
    column = COLUMN + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    return m[:, None], column[None, :], ((m >= job.top) & (m < job.bottom))[:, None]
