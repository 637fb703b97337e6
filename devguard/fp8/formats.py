"""Conversions between number formats, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def widen_scale(scale):
    """To float32. A byte is a float8_e8m0fnu: an exponent alone."""
    if scale.dtype == tl.uint8:
        bits = scale.to(tl.int32) << 23
        # The lowest code is 2**-127 and the highest is NaN, not 0 and infinity.
        bits = tl.where((scale == 0) | (scale == 255), bits | 1 << 22, bits)
        scale = bits.to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def widen(x):
    """To float32. For GPUs without FP8, an int8 holds a float8_e5m2 and a uint8 a float8_e4m3fn."""
    if x.dtype == tl.int8:
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif x.dtype == tl.uint8:
        code = x.to(tl.uint16)
        # Moved into a float16's fields, every code has its value over 256, subnormals too.
        bits = (code & 0x80) << 8 | (code & 0x7F) << 7
        bits = tl.where(code & 0x7F == 0x7F, 0x7E00, bits).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return x.to(tl.float32)


@triton.jit
def quantize_runs(x, AXIS: tl.constexpr, BY_RECIPROCAL: tl.constexpr):
    """The float32 `x` in FP8, and one scale for each run along AXIS, which is kept."""
    scale = scale_for(tl.max(magnitude(x), axis=AXIS, keep_dims=True))
    return divide(x, scale, BY_RECIPROCAL).to(tl.float8e4nv), scale


@triton.jit
def magnitude(x):
    """A float maximum skips NaN. As integers, magnitudes keep their order, and NaN is largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest_magnitude):
    scale = tl.div_rn(largest_magnitude.to(tl.float32, bitcast=True), 448.0)
    return tl.where(scale == 0, 1.0, scale)


@triton.jit
def divide(x, scale, BY_RECIPROCAL: tl.constexpr):
    # `/` is approximate, and would round some values to the wrong FP8 neighbour.
    return _divide_by_reciprocal(x, scale) if BY_RECIPROCAL else tl.div_rn(x, scale)


@triton.jit
def _divide_by_reciprocal(x, scale):
    """`div_rn`'s result from one division for each block: multiply, then correct the rounding."""
    # A tiny scale's reciprocal would overflow.
    boost = tl.where(scale < 2.0**-64, 2.0**64, 1.0)
    x, scale = x * boost, scale * boost
    reciprocal = tl.div_rn(1.0, scale)
    y = x * reciprocal
    # Finite values over an infinite scale are 0, not NaN. `-x` would lose the sign of a zero.
    excess = tl.fma(y, tl.where(reciprocal == 0, 0.0, scale), x * -1.0)
    return tl.fma(excess, reciprocal * -1.0, y)
