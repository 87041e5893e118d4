"""IQ4: a code picks one of 16 integers, which its group's scale multiplies. It holds GGUF's IQ4_NL and IQ4_XS."""

import torch
from torch import Tensor

from tetrad.formats.base import Encoded
from tetrad.formats.integer import Integer

# ggml's kvalues_iq4nl. They lie closer together near zero, as weights do.
TABLE = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


class Iq4(Integer):
    name = "iq4"
    step_bits = 8
    group_sizes = (32,)
    scale_dtypes = (torch.bfloat16,)

    def code_values(self, codes: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        return torch.tensor(TABLE, dtype=dtype, device=codes.device)[codes.int()]

    def all_zero_groups(self, rows: Encoded) -> Tensor:
        """The table has no zero."""
        return torch.zeros_like(rows.scales, dtype=torch.bool)

    def pack_code_words(self, data: Tensor) -> Tensor:
        """The middle bytes change places. Each half of the word is then looked up into one word of INT8's."""
        return data.unflatten(-1, (-1, 2, 2)).mT.flatten(-3)

    unpack_code_words = pack_code_words


IQ4 = Iq4()
