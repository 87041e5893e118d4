"""One module for each format, under its name. The GEMM gets its functions as compile-time arguments.

    decode(words, subtiles, nothing, GROUP, ZEROS, FP16_SCALES, SUBTILE_BYTES, DTYPE) -> the even rows, the odd rows
    row_scales(at, rows, GROUP, FP16_SCALES, BLOCK_SCALED, DTYPE) -> what those rows' sums must be multiplied by

common.decode_fragments explains the first. A format that meets FP4 inputs also has, for its block-scaled order,

    load_k_tile(at) -> plain codes [128, 128] and scale bytes [128, groups]
    scale_values(bytes) -> FP32
    native_scales(bytes) -> as tl.dot_scaled takes them
"""
