"""Reading a compressed-tensors folder from the format's description, without any of Tetrad's code."""

import torch
from safetensors.torch import load_file

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def _nibbles(packed):
    shifts = torch.arange(0, 8 * packed.element_size(), 4)
    return (packed.long()[..., None] >> shifts & 15).flatten(-2)


def decoded(folder):
    """The float64 values of each quantized module."""
    tensors, values = tensors_in(folder), {}
    for name in (name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")):
        packed, scales = tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"]
        codes = _nibbles(packed)
        if packed.dtype == torch.int32:
            codes = codes[:, : tensors[f"{name}.weight_shape"][1]].unflatten(1, (scales.shape[1], -1))
            zeros = tensors.get(f"{name}.weight_zero_point")
            steps = codes - (8 if zeros is None else _nibbles(zeros.T).T[: len(codes), :, None])
        else:
            steps = (_E2M1[codes % 8] * (1 - codes // 8 * 2)).unflatten(1, (scales.shape[1], -1))
        scales = 2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
        values[name] = (steps * scales[..., None]).flatten(1) / tensors.get(f"{name}.weight_global_scale", 1)
    return values


def assert_logits(actual, expected, tolerance=0.03):
    """A near tie in a random router may send one token elsewhere."""
    errors = (actual.float().cpu() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() < tolerance and errors.isfinite().all()
