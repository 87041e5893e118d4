"""Nothing that a caller does to a module or a PackedWeight corrupts it unseen."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad
from tetrad.runtime import strides

from support import oracle, samples
from support.oracle import GEMM_TOLERANCE, LAYER_TOLERANCE, assert_rows

E, H = 3, 64


def columns(seed, device):
    return torch.rand(E, H, **samples.rng(seed, device)).argsort(1)


@pytest.mark.filterwarnings("ignore:.*shuffled groups")
@pytest.mark.parametrize("cast", ["bfloat16", "float16", "float32", "int8", "torch.FloatTensor"])
def test_no_cast_changes_a_module(real_device, cast):
    options = {"expert_map": samples.ints([2, -1, 0, 1]), "input_columns": columns(0, "cpu")}
    experts = tetrad.Experts(*samples.layer_weights(E, H, H), device=real_device, **options)
    inputs = samples.rows(5, H, device=real_device), *samples.routing(5, 4, 2, real_device)
    right, parent = experts(*inputs), torch.nn.ModuleList([experts, torch.nn.Identity()])
    parent[1].register_buffer("other", torch.ones(1))
    parent.type(getattr(torch, cast, cast)).half().to(real_device)
    assert parent[1].other.dtype == (torch.int8 if cast == "int8" else torch.float16)
    assert torch.equal(experts(*inputs), right)


def test_the_fp16_guard_follows_the_values(real_device, recwarn):
    safe, unsafe = (samples.constant_weight(1, H, H, 0.5, real_device) for _ in range(2))
    unsafe.scales[..., 0] = 2.0**-40
    x = samples.rows(2, H, device=real_device, dtype=torch.float16)
    call = samples.ints([[0], [0]], real_device), torch.ones(2, 1, device=real_device)
    p, experts = tetrad.pack(safe), tetrad.Experts(safe, safe, safe)
    moved = p.to(p.device)
    for values, target in itertools.product((unsafe, safe), (p, moved)):
        tetrad.pack(values, out=target)
        experts.to("cpu").to(real_device).reload(safe, safe, values)
        for run in lambda: tetrad.linear(x, p), lambda: tetrad.linear(x, moved), lambda: experts(x, *call):
            if values is safe:
                assert run().isfinite().all()
            else:
                with pytest.raises(ValueError, match=r"use torch\.bfloat16"):
                    run()
    assert any("must not be replayed" in str(each.message) for each in recwarn) == (real_device.type == "cuda")


def misaligned(data):
    return data.new_empty(data.numel() + 1)[1:].view_as(data).copy_(data)


@pytest.mark.parametrize(
    "spoil",
    [lambda d: d[:, :-16], lambda d: d[:0], lambda d: d.flatten(), lambda d: d.float(), misaligned],
    ids=["short", "empty", "flat", "cast", "misaligned"],
)
def test_spoiled_data_is_refused_before_a_launch(real_device, spoil):
    p, x = tetrad.pack(samples.weight(1, H, H, real_device)), samples.rows(4, H, device=real_device)
    bad, ids = replace(p, data=spoil(p.data)), samples.ints([0] * 4, real_device)
    for call in lambda p: tetrad.linear(x, p), lambda p: tetrad.grouped_contiguous(x, p, ids):
        call(p)
        with pytest.raises((ValueError, TypeError), match=r"p\.data"):
            call(bad)
    experts = tetrad.Experts(*samples.layer_weights(1, H, H, real_device))
    experts.down = spoil(experts.down)
    with pytest.raises((ValueError, TypeError), match="down"):
        experts(x, ids[:, None], torch.ones(4, 1, device=real_device))


def test_short_data_is_neither_unpacked_nor_overwritten():
    w = samples.weight(2, H, H)
    for change in {"data": tetrad.pack(w).data[:, :-16]}, {"k": 4 * H}:
        bad = replace(tetrad.pack(w), **change)
        for call in bad.unpack, lambda bad=bad: tetrad.pack(w, out=bad):
            with pytest.raises(ValueError, match="data must have shape"):
                call()


@pytest.mark.filterwarnings("ignore:.*shuffled groups")
def test_reload_takes_new_input_columns(real_device):
    old, new = (samples.layer_weights(E, H, H, real_device, seed) for seed in (0, 1))
    experts = tetrad.Experts(*old, input_columns=columns(0, real_device))
    address, order = experts.input_columns.data_ptr(), columns(1, real_device)
    x, ids, weights = samples.rows(6, H, device=real_device), *samples.routing(6, E, 1, real_device)
    before = experts(x, ids, weights)
    for bad in order[:, :-1], order + 1:
        with pytest.raises(ValueError, match="input_columns"):
            experts.reload(*new, input_columns=bad)
    with pytest.raises(ValueError, match="gate must be None"):
        experts.reload(None, *new[1:], input_columns=order)
    assert torch.equal(experts(x, ids, weights), before)
    experts.reload(*new, input_columns=order.cpu().int())
    assert experts.input_columns.data_ptr() == address
    right = oracle.layer(x.gather(1, order[ids[:, 0].long()]), new, ids, weights)
    assert_rows(experts(x, ids, weights), right, LAYER_TOLERANCE)
    with pytest.raises(ValueError, match="built without"):
        tetrad.Experts(*old).reload(*new, input_columns=order)


@pytest.mark.parametrize("out_first", [False, True])
def test_x_and_out_may_be_column_slices_of_one_buffer(device, out_first):
    w, k = samples.weight(1, H, 160, device), 160
    p, ids = tetrad.pack(w), samples.ints([0] * 21, device)
    for call in (
        lambda x, out: tetrad.linear(x, p, out=out),
        lambda x, out: tetrad.grouped_contiguous(x, p, ids, out=out),
    ):
        buffer = torch.full((21, k + H), torch.nan, dtype=torch.bfloat16, device=device)
        x, out = (buffer[:, H:], buffer[:, :H]) if out_first else (buffer[:, :k], buffer[:, k:])
        before = x.copy_(samples.rows(21, k, device=device)).clone()
        call(x, out)
        assert_rows(out, before.double() @ oracle.values(w, 0).T, GEMM_TOLERANCE)
        assert torch.equal(x, before)
        with pytest.raises(ValueError, match="out overlaps x"):
            call(x, buffer[:, 8 : H + 8] if out_first else buffer[:, k - 8 : -8])


ROWS = st.builds(
    lambda number, length, gap: strides.Rows(number, length, length + gap), *[st.integers(1, 5)] * 2, st.integers(0, 9)
)


@given(ROWS, ROWS)
def test_overlap_is_exact(first, second):
    def bytes_of(rows, start):
        return {start + row * rows.stride + byte for row in range(rows.number) for byte in range(rows.length)}

    for distance in range(-75, 75):
        assert strides.share_bytes(first, second, distance) == bool(bytes_of(first, 0) & bytes_of(second, distance))
