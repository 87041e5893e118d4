"""The limits that docs/api.md states."""

MAX_EXPERTS = 4096  # the sort keeps two counters for each in shared memory
MAX_TOP_K = 32  # the weighted sum gives each slot one lane of a warp
MAX_ROUTES = 1 << 30  # with any padding, their numbers fit an int32
MAX_BLOCK_M = 1024
MAX_INPUT_BYTES = 1 << 36  # of the rows that one GEMM reads: their offsets are 32 bits, in units of 16 bytes
