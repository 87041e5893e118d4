"""Whether a timed call has filled `work.out` rightly, in every row."""

import torch
from torch import Tensor

from tetrad.bench.ours import intermediate_of
from tetrad.bench.rivals import RIVALS
from tetrad.bench.workloads import Workload
from tetrad.formats.inputs import FP8_INPUT

GEMM_TOLERANCE = 6e-3
LAYER_TOLERANCE = 1.2e-2
FP8_ALLOWANCE = 2  # times each tolerance: Hopper's FP8 accumulator keeps fewer bits than FP32
# A rival rounds in its own way, and is only checked for being driven correctly.
RIVAL_TOLERANCE = 0.05
RIVAL_FP8_TOLERANCE = 0.15
ENGINE_TOLERANCE = 0.3  # its kernel may quantize activations, even to FP4


class WrongResultError(RuntimeError):
    pass


def own_error(work: Workload, name: str) -> float:
    """Of the worst row.

    With input_format, a last bit of a layer's intermediate can move a value to the next code, or a whole row's scale.
    So the intermediate is checked first, and then the result that follows from that very intermediate.
    """
    kind, is_layer = work.case.shape.input_kind, work.stage == "layer"
    tolerance = (LAYER_TOLERANCE if is_layer else GEMM_TOLERANCE) * (FP8_ALLOWANCE if kind is FP8_INPUT else 1)
    what = f"{name} is wrong on {work.case.label} ({work.stage})"
    if not (is_layer and kind.quantizes):
        return worst_row(work.out, work.expected(), tolerance, what)
    intermediate = intermediate_of(work)
    before = worst_row(intermediate, work.expected_intermediate(), tolerance, f"{what}, in its intermediate")
    return max(before, worst_row(work.out, work.expected(intermediate), tolerance, what))


def rival_error(work: Workload, name: str) -> float:
    tolerance = RIVAL_FP8_TOLERANCE if work.case.shape.input_kind is FP8_INPUT else RIVAL_TOLERANCE
    if name in RIVALS and RIVALS[name].is_engine:
        tolerance = ENGINE_TOLERANCE
    return worst_row(work.out, work.expected(), tolerance, f"{name} is wrong on {work.case.label} ({work.stage})")


def worst_row(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> float:
    """The largest relative L2 error of a row that should have been written."""
    errors = [expected.new_zeros(1)]
    for got, want in zip(actual.split(8192), expected.split(8192), strict=True):
        errors.append(((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300))[~want[:, 0].isnan()])
    if not (worst := float(torch.cat(errors).max())) <= tolerance:
        raise WrongResultError(f"{what}: a row is off by {worst:.2g}")
    return worst
