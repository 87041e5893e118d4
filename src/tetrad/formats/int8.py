"""INT8: (code - zero point) * scale. It also holds GGUF's Q5_0, Q6_K and Q8_0."""

from tetrad.formats.integer import Integer


class Int8(Integer):
    name = "int8"
    code_bits = step_bits = 8
    group_sizes = 16, 32, 64, 128
    allows_whole_rows = True
    default_zero = middle_code = 128


INT8 = Int8()
