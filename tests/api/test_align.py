import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad

from support import samples
from support.samples import ints


def check(ids, experts, block_m, expert_map=None):
    sorted_ids, expert_ids, padded = tetrad.align(ids, experts, block_m, expert_map)
    routes, table = ids.numel(), range(experts) if expert_map is None else expert_map.tolist()
    groups = {}
    for route, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < experts and 0 <= table[expert] < experts:
            groups.setdefault(table[expert], []).append(route)
    slots, blocks = [], []
    for expert, group in sorted(groups.items()):
        slots += group + [routes] * (-len(group) % block_m)
        blocks += [expert] * -(-len(group) // block_m)
    length = routes * block_m if routes < experts else routes + experts * (block_m - 1)
    assert sorted_ids.dtype == expert_ids.dtype == padded.dtype == torch.int32
    assert padded.tolist() == [len(slots)]
    assert sorted_ids.tolist() == slots + [routes] * (length - len(slots))
    assert expert_ids.tolist() == blocks + [-1] * (-(-length // block_m) - len(blocks))


@given(
    tokens=st.integers(0, 200),
    top_k=st.integers(1, 8),
    experts=st.integers(1, 70),
    block_m=st.integers(1, 128),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    mapped=st.booleans(),
)
def test_random_routings(device, tokens, top_k, experts, block_m, dtype, mapped):
    source = samples.rng(tokens, device)
    ids = torch.randint(-2, experts + 2, (tokens, top_k), dtype=dtype, **source)
    check(ids, experts, block_m, (torch.randperm(experts, **source) - experts // 2).int() if mapped else None)


@pytest.mark.parametrize("experts", [1, 257, 384, 1025, 4096])
def test_many_experts(device, experts):
    ids = torch.randint(experts, (700, 4), **samples.rng(0, device))
    ids[-1] = experts - 1
    check(ids, experts, 8)


def test_a_large_batch_is_sorted_stably(real_device):
    check(samples.routing(20000, 48, 8, real_device)[0], 48, 64)


def test_every_route_to_one_expert(device):
    check(ints([[0] * 8] * 64, device), 4, 16)


@pytest.mark.parametrize("expert_map", [None, [1, 0, 2**31 - 1, -7]])
@pytest.mark.all_cpu_kernels
def test_ids_far_out_of_range(device, expert_map):
    ids = torch.tensor([[4, -2, 2**31 - 1, 2**32 + 1, -(2**32) + 1, 1, 2, 3]], device=device)
    check(ids, 4, 8, expert_map and ints(expert_map, device))
