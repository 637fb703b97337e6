"""FP8 layers and kernels that run on the device of their inputs, whichever device is current."""

from devguard.fp8.dequantize import weight_dequant_block
from devguard.fp8.layer import fp8_grouped_linear, fp8_linear
from devguard.fp8.matmul import fp8_block_matmul, w8a8_block_fp8_matmul_triton
from devguard.fp8.quantize import act_quant, triton_quantize_fp8_block

__all__ = [
    "act_quant",
    "fp8_block_matmul",
    "fp8_grouped_linear",
    "fp8_linear",
    "triton_quantize_fp8_block",
    "w8a8_block_fp8_matmul_triton",
    "weight_dequant_block",
]
