"""The three single GEMMs, on every backend."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad

from support import oracle, samples
from support.oracle import assert_rows, assert_same_bits
from support.samples import ints


def run_indexed(x, p, ids, block_m=16, top_k=None, **options):
    routing = tetrad.align(ids, p.num_experts, block_m)
    return tetrad.indexed(x, p, *routing, top_k=top_k or ids.shape[1], block_m=block_m, **options)


@pytest.mark.parametrize("block_m", [8, 16, 20, 64, 128, 256])
def test_indexed_gives_the_same_bits_at_any_block_m(device, block_m):
    w, x = samples.weight(3, 128, 128, device), samples.rows(150, 128, device=device)
    ids = ints([[0, 1]] * 9 + [[0, -1]] * 140 + [[2, 0]], device)
    y = run_indexed(x, tetrad.pack(w), ids, block_m)
    assert_rows(y, oracle.gemm(x, w, ids, 2))
    assert_same_bits(y, run_indexed(x, tetrad.pack(w), ids, 1))


def test_indexed_with_one_row_per_route(device):
    w, x = samples.weight(5, 256, 128, device), samples.rows(21, 128, device=device)
    ids, _ = samples.routing(7, 5, 3, device)
    assert_rows(run_indexed(x, tetrad.pack(w), ids, top_k=1), oracle.gemm(x, w, ids))


@pytest.mark.all_cpu_kernels
def test_indexed_follows_vllm_conventions(device):
    """Sentinels, a -1 block in the live part, junk past the count, and a length that is no multiple of block_m."""
    w, x = samples.weight(3, 128, 128, device), samples.rows(8, 128, device=device)
    blocks = [[9, 0, 2, 7, 4, 6, 1, 5], [3] + [16] * 7, [8, 10] + [16] * 6, [15, 11] + [16] * 6, [12, 13, 14] + [0] * 8]
    sorted_ids, expert_ids = ints([route for block in blocks for route in block], device), [1, 1, -1, 2, 2, 0]
    y = tetrad.indexed(x, tetrad.pack(w), sorted_ids, ints(expert_ids, device), ints([32], device), top_k=2, block_m=8)
    assert_rows(y, oracle.gemm(x, w, ints([1] * 8 + [-1, 1, -1, 2, -1, -1, -1, 2], device), 2))


@pytest.mark.parametrize("padded", [-5, 0, 24, 2**31 - 1])
def test_indexed_skips_whatever_is_out_of_range(device, padded):
    w, x = samples.weight(2, 128, 128, device), samples.rows(4, 128, device=device)
    sorted_ids = ints([0, -1, 2**31 - 1, 4, 4, 4, 4, 4, 1] + [4] * 7 + [2] + [4] * 7, device)
    routing = sorted_ids, ints([1, 2, -(2**31)], device), ints([padded], device)
    y = tetrad.indexed(x, tetrad.pack(w), *routing, top_k=1, block_m=8)
    assert_rows(y, oracle.gemm(x, w, ints([1 if padded > 0 else -1, -1, -1, -1], device)))


@pytest.mark.all_cpu_kernels
def test_every_tile_width(device):
    counts = [8 * i - i % 3 for i in range(1, 17)]
    w, x = samples.weight(16, 256, 160, device), samples.rows(sum(counts), 160, device=device)
    m_indices = torch.arange(16, device=device).repeat_interleave(ints(counts, device)).int()
    assert_rows(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), oracle.gemm(x, w, m_indices))


@pytest.mark.parametrize("sms", [1, 3, 16, 132])
@pytest.mark.parametrize(("k", "counts"), [(2080, [1, 17]), (2048, [48, 0]), (1056, [96, 49]), (1024, [130, 9])])
def test_every_split_at_several_sm_counts(kernel, use_backend, sms, k, counts):
    device = use_backend(kernel, sms)
    w, x, counts = samples.weight(2, 130, k, device), samples.rows(2, 130, k, device=device), ints(counts, device)
    expected = oracle.gemm(x.flatten(0, 1), w, samples.masked_experts(counts, 130))
    assert_rows(tetrad.grouped_masked(x, tetrad.pack(w), counts).flatten(0, 1), expected)


@pytest.mark.parametrize(("n", "k"), [(65, 96), (34, 32), (176, 352), (1440, 96), (96, 1440), (2304, 256)])
def test_shapes_that_are_not_whole_tiles(device, n, k):
    w, x = samples.weight(2, n, k, device), samples.rows(5, k, device=device)
    m_indices = ints([1, 1, 1, -1, 0], device)
    assert_rows(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), oracle.gemm(x, w, m_indices))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_contiguous_padding_changes_nothing(device, poison):
    m_indices = ints([0] * 5 + [-1] * 251 + [2] * 130 + [-1] * 126, device)
    w, x = samples.weight(3, 128, 96, device), samples.rows(512, 96, device=device)
    clean = tetrad.grouped_contiguous(x * (m_indices >= 0)[:, None], tetrad.pack(w), m_indices)
    x[m_indices < 0] = poison
    assert_same_bits(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), clean)
    assert_rows(clean, oracle.gemm(x, w, m_indices))


def test_contiguous_rows_in_any_order(device):
    """More runs than the planner has threads."""
    w, x = samples.weight(3, 32, 32, device), samples.rows(150, 32, device=device)
    m_indices = torch.randint(-1, 4, (150,), **samples.rng(0, device)).int()
    assert_rows(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), oracle.gemm(x, w, m_indices))


@pytest.mark.parametrize("counts", [[1, 0, 3, 0], [8, 0, 1, 8], [0, 0, 0, 0], [9, -1, 2**31 - 1, 2]])
@pytest.mark.all_cpu_kernels
def test_masked_touches_only_live_rows(device, counts):
    w, x, counts = samples.weight(4, 128, 96, device), samples.rows(4, 8, 96, device=device), ints(counts, device)
    experts = samples.masked_experts(counts, 8)
    x[experts < 0] = math.nan
    y = tetrad.grouped_masked(x, tetrad.pack(w), counts, expected_m=3)
    assert_rows(y, oracle.gemm(x.flatten(0, 1), w, experts).view(4, 8, 128))


def test_no_rows(device):
    p, x = tetrad.pack(samples.weight(2, 64, 32, device)), samples.rows(0, 32, device=device)
    assert run_indexed(x, p, ints([], device).view(0, 2)).shape == (0, 64)
    assert tetrad.grouped_contiguous(x, p, ints([], device)).shape == (0, 64)
    assert tetrad.grouped_masked(x.view(2, 0, 32), p, ints([0, 0], device)).shape == (2, 0, 64)


@pytest.mark.parametrize("k", [256, 2048])
def test_small_integers_are_exact(device, k):
    w = samples.weight(2, 128, k, device)
    w = tetrad.QuantizedWeight(w.codes, w.scales.sign(), "int4")
    x, m_indices = torch.randint(-3, 4, (9, k), **samples.rng(0, device)).bfloat16(), ints([0] * 4 + [1] * 5, device)
    assert torch.equal(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), oracle.gemm(x, w, m_indices).bfloat16())


def test_signed_and_zero_scales(device):
    w = samples.constant_weight(1, 8, 128, 1.0, device)
    w.scales[:] = torch.tensor([-0.5, 0.25, 0, 1])
    y = tetrad.grouped_contiguous(torch.ones(1, 128, device=device).bfloat16(), tetrad.pack(w), ints([0], device))
    assert y.tolist() == [[24] * 8]


@pytest.mark.parametrize("exponents", [(0, 100), (60, 180), (128, 248), (0, 121)], ids=str)
def test_decode_of_every_code_and_scale(device, exponents):
    """Together the windows hold every BF16 scale below 2^122, zero and subnormals included, in even and odd rows."""
    stride = 1 if device.type == "cuda" else 61
    bits = torch.arange(exponents[0] * 128, (exponents[1] + 1) * 128, stride, device=device)
    scales = bits.short().view(torch.bfloat16)
    scales = torch.cat([scales, -scales, scales[:1] * 0]).repeat_interleave(2)[None, :, None]
    nibbles = torch.arange(16, dtype=torch.uint8, device=device)
    codes = (nibbles + (15 - nibbles) * 16).expand(1, scales.shape[1], 16)
    w, x = tetrad.QuantizedWeight(codes, scales, "int4"), torch.eye(32, device=device).bfloat16()
    y = tetrad.grouped_contiguous(x, tetrad.pack(w), ints([0] * 32, device))
    assert torch.equal(y, oracle.values(w, 0).T.bfloat16())


def test_each_expert_has_its_own_scale_range(device):
    w, x = samples.weight(2, 64, 64, device), samples.rows(2, 64, device=device)
    w.scales[0] *= 2.0**-100
    w.scales[1] *= 2.0**100
    assert_rows(
        tetrad.grouped_contiguous(x, tetrad.pack(w), ints([0, 1], device)), oracle.gemm(x, w, ints([0, 1], device))
    )


def test_strided_and_misaligned_arguments(device):
    w, m_indices = samples.weight(2, 64, 96, device), ints([[0, 9], [1, 9], [1, 9]], device)[:, 0]
    wide, p = samples.rows(3, 128, device=device), tetrad.pack(w)
    for x in wide[:, :96], wide[:, 1:97], wide[:1, :96].expand(3, 96), samples.rows(96, 3, device=device).T:
        out = torch.full((3, 80), math.nan, dtype=torch.bfloat16, device=device)
        tetrad.grouped_contiguous(x, p, m_indices, out=out[:, 8:72])
        assert_rows(out[:, 8:72], oracle.gemm(x, w, m_indices))
        assert out[:, :8].isnan().all() and out[:, 72:].isnan().all()


def test_batch_invariant_rows(device):
    p, x = tetrad.pack(samples.weight(2, 128, 2048, device)), samples.rows(140, 2048, device=device)
    alone = tetrad.grouped_contiguous(x[137:138], p, ints([1], device), batch_invariant=True)
    assert_same_bits(alone[0], tetrad.grouped_contiguous(x, p, ints([1] * 140, device), batch_invariant=True)[137])


@given(
    experts=st.integers(1, 5),
    n=st.integers(48, 300),
    groups=st.integers(1, 12),
    tokens=st.integers(1, 40),
    top_k=st.integers(1, 4),
    block_m=st.integers(8, 128),
    seed=st.integers(0, 99),
)
def test_random_shapes_and_routings(device, experts, n, groups, tokens, top_k, block_m, seed):
    w, x = samples.weight(experts, n, groups * 32, device, seed), samples.rows(tokens, groups * 32, device=device)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), **samples.rng(seed, device))
    assert_rows(run_indexed(x, tetrad.pack(w), ids, block_m), oracle.gemm(x, w, ids, top_k))


def test_the_check_rejects_wrong_results():
    w, x, ids = samples.weight(2, 128, 128), samples.rows(4, 128), ints([0, 1, 1, -1])
    expected = oracle.gemm(x, w, ids)
    assert_rows(expected.bfloat16(), expected)
    zeroed_row = expected * torch.tensor([1, 0, 1, 1])[:, None]
    swapped_expert = oracle.gemm(x, w, ints([0, 1, 0, -1]))
    for wrong in zeroed_row, swapped_expert, expected * 1.05, expected.nan_to_num(), expected * math.nan:
        with pytest.raises(AssertionError):
            assert_rows(wrong.bfloat16(), expected)
