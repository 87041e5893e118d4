"""The limits that docs/api.md states."""

MAX_EXPERTS = 4096  # the sort keeps two counters for each in shared memory
MAX_TOP_K = 32  # the weighted sum gives each slot one lane of a warp
MAX_GROUPS = 32  # of a router's experts: selection gives each group one lane
MAX_ROUTES = 1 << 30  # with any padding, their numbers fit an int32
MAX_BLOCK_M = 1024
MAX_RANK = 512  # of an adapter: a program holds 16 routes' products with its first factor in registers
MAX_SCRATCH_BYTES = 5 << 28  # of a layer's top-k call: 1.25 GiB
MAX_INPUT_BYTES = 1 << 36  # of the rows that one GEMM reads: their offsets are 32 bits, in units of 16 bytes

# Those that docs/checkpoints.md states. Each is several times what the largest model needs.
MAX_MODEL_EXPERTS = 1 << 16  # in a layer, over all ranks
MAX_LAYERS = 4096
MAX_NAME_LENGTH = 1024  # of a tensor or a GGUF key
MAX_JSON_BYTES = 256 << 20
MAX_JSON_DEPTH = 64
MAX_GGUF_ENTRIES = 1 << 16  # tensors in one file, and keys
MAX_GGUF_ITEMS = 1 << 22  # in all of one header's arrays
