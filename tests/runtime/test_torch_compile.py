import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tetrad
from tetrad.formats.catalog import SCHEMES

from support import samples
from support.oracle import assert_same_bits
from support.samples import ints

pytestmark = pytest.mark.usefixtures("unpoisoned")


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return "inductor" if shutil.which("g++") else "aot_eager"


def test_a_layer_with_a_dynamic_token_count(real_device, compiler):
    experts = tetrad.Experts(*samples.layer_weights(4, 64, 32, real_device), limit=5)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in 40_000, 7, 300, 1, 0:
        inputs = samples.rows(tokens, 64, device=real_device), *samples.routing(tokens, 4, 2, real_device)
        # PyTorch always specialises sizes 1 and 0.
        with torch.compiler.set_stance("fail_on_recompile" if tokens in (7, 300) else "default"):
            assert_same_bits(compiled(*inputs), experts(*inputs))


def calls(device, scheme="int4_g32", dtype=torch.bfloat16):
    """Every public operation, with all rows routed."""
    weights = samples.layer_weights(4, 64, 32, device, scheme=scheme)
    experts, p = tetrad.Experts(*weights), tetrad.pack(weights[0])
    dense = tetrad.pack(samples.weight(1, 64, 64, device, scheme=scheme))

    def run(x, ids, router_weights, counts, expert_map, out):
        grouped = x.view(4, -1, 64)
        return (
            tetrad.indexed(x, p, *tetrad.align(ids, 4, 16, expert_map), top_k=2, block_m=16),
            tetrad.grouped_contiguous(x, p, ids[:, 0]),
            tetrad.grouped_masked(grouped, p, counts),
            tetrad.linear(grouped, dense, x[0]),
            experts.masked(grouped, counts),
            experts(x, ids, router_weights, expert_map, out),
        )

    def arguments(tokens):
        x = samples.rows(tokens, 64, device=device, dtype=dtype)
        ids, router_weights = samples.routing(tokens, 4, 2, device)
        return x, ids, router_weights, ints([tokens // 4] * 4, device), ints([3, 1, 0, 2], device), torch.zeros_like(x)

    return run, arguments


@pytest.mark.parametrize(("scheme", "dtype"), [("int4_g32", torch.bfloat16), ("nvfp4", torch.float16)])
def test_every_operation_in_one_graph(real_device, compiler, scheme, dtype):
    run, arguments = calls(real_device, scheme, dtype)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in 12, 40:
        given = arguments(tokens)
        results = compiled(*given)
        for got, want in zip(results, run(*arguments(tokens)), strict=True):
            assert_same_bits(got, want)
        assert_same_bits(given[-1], results[-1])


def test_every_scheme_has_its_name_under_dynamic_shapes():
    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def named(x, scheme):
        return x + 1, scheme.name

    for name, scheme in SCHEMES.items():
        torch.compiler.reset()
        assert named(torch.zeros(2), scheme)[1] == name


def test_opcheck(real_device):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tetrad":
                seen.append((op, args))
            return op(*args, **(kwargs or {}))

    run, arguments = calls(real_device)
    with Recorder():
        run(*arguments(12))
    assert len({op for op, _ in seen}) == 3
    for op, args in seen:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
