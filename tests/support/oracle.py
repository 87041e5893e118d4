"""The float64 truth, written without any of Tetrad's code."""

import math

import gguf
import torch

GEMM_TOLERANCE = 6e-3
LAYER_TOLERANCE = 1.2e-2
GRADIENT_TOLERANCE = 2e-2


def small_float(bits, exponent_bits, mantissa_bits):
    """The value of a sign, an exponent and a mantissa."""
    bits, bias = bits.long(), 2 ** (exponent_bits - 1) - 1
    exponent, fraction = (bits >> mantissa_bits) % 2**exponent_bits, (bits % 2**mantissa_bits) / 2**mantissa_bits
    size = (fraction.double() + (exponent > 0)) * power_of_two(exponent.clamp(min=1) - bias)
    return torch.where(bits >> exponent_bits + mantissa_bits == 1, -size, size)


def power_of_two(exponents):
    table = [math.ldexp(1, exponent) for exponent in range(-127, 129)]
    return torch.tensor(table, dtype=torch.float64, device=exponents.device)[exponents + 127]


def values(w, expert):
    """`expert` may be a slice, or ... for a weight without an expert axis."""
    codes, scales = w.codes[expert].long(), w.scales[expert]
    bits = 8 if w.format.endswith("8") else 4
    columns = torch.arange(codes.shape[-1] * 8 // bits, device=codes.device)
    groups = columns // (len(columns) // scales.shape[-1])
    codes = codes[..., columns * bits // 8] // 2 ** (columns * bits % 8) % 2**bits
    if w.format == "iq4":
        return torch.tensor(gguf.quants.IQ4_NL.kvalues, device=codes.device)[codes] * scales.double()[..., groups]
    if w.format.startswith(("int", "affine")):
        steps = codes - (2 ** (bits - 1) if w.zeros is None else w.zeros[expert][..., groups])
        return steps * scales.double()[..., groups] + (0 if w.offsets is None else w.offsets[expert][..., groups])
    if w.format == "mxfp4":
        return small_float(codes, 2, 1) * power_of_two(scales.long() - 127)[..., groups]
    scales = small_float(scales.view(torch.uint8), 4, 3) * w.global_scale[expert].double()[..., None, None]
    return small_float(codes, 2, 1) * scales[..., groups].reshape(codes.shape)


def gemm(x, w, route_experts, top_k=1, weight_dtype=torch.float64):
    """Rows whose expert is out of range are NaN. The weights are first rounded to `weight_dtype`."""
    route_experts = route_experts.flatten()
    y = torch.full((len(route_experts), w.codes.shape[1]), math.nan, dtype=torch.float64, device=x.device)
    for expert in set(route_experts.unique().tolist()) & set(range(len(w.codes))):
        routes = (route_experts == expert).nonzero().flatten()
        y[routes] = x[routes // top_k].double() @ values(w, expert).to(weight_dtype).double().T
    return y


def activate(name, a, b, limit=None, alpha=None, beta=None):
    """`b` is None in an ungated layer."""
    limit = limit or (7 if name == "gpt_oss_swiglu" else math.inf)
    a, b = a.clamp(max=limit), 1 if b is None else b.clamp(-limit, limit)
    if name == "gpt_oss_swiglu":
        return a / (1 + torch.exp(-(alpha or 1.702) * a)) * (b + (1 if beta is None else beta))
    if name == "situ":
        alpha, beta = alpha or 4, beta or 25
        return alpha * torch.tanh(a / alpha) / (1 + torch.exp(-a)) * beta * torch.tanh(b / beta)
    weight = {
        "silu": lambda: 1 / (1 + torch.exp(-a)),
        "gelu": lambda: (1 + torch.erf(a / math.sqrt(2))) / 2,
        "gelu_tanh": lambda: (1 + torch.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))) / 2,
        "relu2": lambda: a * (a > 0),
    }
    return a * weight[name]() * b


def routes(x, weights, ids, activation="silu", gate_bias=None, up_bias=None, down_bias=None, **constants):
    """Each route's output [T, top_k, H], NaN where it is skipped."""
    (gate, up, down), weight_dtype = weights, constants.pop("weight_dtype", torch.float64)
    safe = ids.flatten().clamp(0, len(up.codes) - 1)

    def project(rows, w, bias, top_k):
        return gemm(rows, w, ids, top_k, weight_dtype) + (0 if bias is None else bias[safe].double())

    b = project(x, up, up_bias, ids.shape[1])
    a, b = (b, None) if gate is None else (project(x, gate, gate_bias, ids.shape[1]), b)
    return project(activate(activation, a, b, **constants), down, down_bias, 1).unflatten(0, ids.shape)


def layer(x, weights, ids, router_weights, **options):
    live = (ids >= 0) & (ids < len(weights[1].codes))
    return torch.where(live[..., None], routes(x, weights, ids, **options) * router_weights[..., None], 0).sum(1)


def differentiable_layer(
    x, weights, ids, router_weights, terms=(), slots=None, columns=None, activation="silu", **others
):
    """For autograd. `terms` is (A, B) by role, and `slots` each token's. `others` are biases and constants."""
    matrices, terms = dict(zip(("gate", "up", "down"), weights, strict=True)), dict(terms)
    biases = {role: others.pop(f"{role}_bias", None) for role in matrices}
    slots, y = torch.zeros_like(ids[:, 0]) if slots is None else slots, torch.zeros_like(x)

    def project(role, rows, expert, tokens):
        gathered = rows if columns is None or role == "down" else rows[:, columns[expert]]
        result = gathered @ values(matrices[role], expert).T + (0 if biases[role] is None else biases[role][expert])
        for slot, (a, b) in enumerate(zip(*terms.get(role, ((), ())), strict=True)):
            result = result + (slots[tokens, None] == slot) * (rows @ a[expert].T @ b[expert].T)
        return result

    for expert in range(len(weights[1].codes)):
        tokens, places = (ids == expert).nonzero().T
        pair = [project(role, x[tokens], expert, tokens) for role in ("gate", "up") if matrices[role] is not None]
        result = project("down", activate(activation, *(*pair, None)[:2], **others), expert, tokens)
        y = y.index_add(0, tokens, result * router_weights[tokens, places, None])
    return y


def assert_gradients(actual, expected, leaves, exact_leaves, incoming, kernels=False):
    """Of two results, from the same incoming gradient. Returns the actual ones.

    The kernels round between their steps. A short row can cancel, so there it counts as no smaller than a usual one.
    """
    found = torch.autograd.grad(actual, leaves, incoming)
    wanted = torch.autograd.grad(expected, exact_leaves, incoming.double().nan_to_num())
    for got, right, leaf in zip(found, wanted, leaves, strict=True):
        assert got.shape == leaf.shape and got.dtype == leaf.dtype
        sizes, errors = (torch.atleast_2d(each).norm(dim=-1) for each in (right, got - right))
        if kernels and right.shape[-1] < 64:
            sizes = torch.where(sizes > 0, sizes.clamp(min=sizes[sizes > 0].median()), 0)
        assert (errors <= GRADIENT_TOLERANCE * sizes).all(), f"{list(got.shape)}: {(errors / sizes).nan_to_num().max()}"
    return found


def exact(leaves):
    return [leaf.detach().double().nan_to_num().requires_grad_() for leaf in leaves]


def assert_rows(actual, expected, tolerance=GEMM_TOLERANCE, dtype=torch.bfloat16):
    """Every row is close. A row that is NaN in `expected` must still be NaN: nothing may have written to it."""
    assert actual.shape == expected.shape and actual.dtype == dtype
    actual, expected = actual.double().flatten(0, -2), expected.to(actual.device).double().flatten(0, -2)
    dead = expected.isnan().any(1)
    assert actual[dead].isnan().all(), "a row without a route was written"
    errors = (actual - expected)[~dead].norm(dim=1)
    wrong = ~(errors <= tolerance * expected[~dead].norm(dim=1))
    assert not wrong.any(), f"{int(wrong.sum())} rows are wrong, first {(~dead).nonzero()[wrong][:8, 0].tolist()}"


def assert_same_bits(a, b):
    assert torch.equal(a.contiguous().view(torch.int16), b.contiguous().view(torch.int16))
