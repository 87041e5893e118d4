"""The benchmark checks what it times."""

from dataclasses import replace

import pytest
import torch

from tetrad import cli
from tetrad.bench import cases, check, ours, steps, timing, workloads
from tetrad.bench.runner import Runner
from tetrad.specs.chips import default_device

from support.backends import takes_fp8


@pytest.mark.parametrize("case", [cases.MODELS[1], cases.MODELS[4], cases.MODELS[8], cases.DENSE[0]])
def test_each_kind_of_case_is_checked_and_timed(case, monkeypatch):
    monkeypatch.setattr(workloads, "_COLD_BYTES", 1)
    shape, device = (
        replace(case.shape, experts=min(case.shape.experts, 8), hidden=256, intermediate=128),
        default_device(),
    )
    (row,) = Runner(device, timing.BURST, None).run(workloads.random_model(shape, device), [replace(case, shape=shape)])
    assert 0 < row.error["tetrad"] < 1.2e-2 and row.us["tetrad"][0] > 0


@pytest.mark.parametrize(
    "spoil", [lambda out: out[-1].zero_(), lambda out: out.mul_(1.05), lambda out: out[0].fill_(torch.nan)]
)
def test_bench_fails_on_a_wrong_result(monkeypatch, capsys, spoil):
    prepare = ours.Tetrad.prepare

    def spoiled(self, work):
        call = prepare(self, work)
        return lambda: (call(), spoil(work.out))

    monkeypatch.setattr(ours.Tetrad, "prepare", spoiled)
    assert cli.main(["bench", "--burst", "--only", "indexed"]) == 1
    assert "tetrad is wrong on" in capsys.readouterr().err


@pytest.mark.parametrize("input_format", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("stage", ["result", "intermediate"])
def test_with_input_format_one_row_that_is_5_percent_off_fails(device, monkeypatch, input_format, stage):
    if input_format == "fp8" and not takes_fp8(device):
        pytest.skip("this backend has no FP8 activations")
    shape = replace(cases.SMALL, experts=4, top_k=2, hidden=256, intermediate=128)
    shape = cases.in_fp8(shape) if input_format == "fp8" else cases.in_fp4(shape, input_format)
    model = workloads.random_model(shape, device)
    work = workloads.Workload(model, cases.Case(shape, "layer", 40), "layer")
    ours.Tetrad(model).prepare(work)()
    assert 0 < check.own_error(work, "tetrad") < 2.4e-2
    intermediate = ours.intermediate_of(work)
    (work.out if stage == "result" else intermediate)[7] *= 1.05
    monkeypatch.setattr(check, "intermediate_of", lambda _: intermediate)
    with pytest.raises(
        check.WrongResultError, match="in its intermediate" if stage == "intermediate" else r"\(layer\):"
    ):
        check.own_error(work, "tetrad")


@pytest.mark.parametrize("shared", [False, True])
def test_steps_go_round_the_experts(shared):
    shape = replace(cases.SMALL, experts=32, top_k=4, hidden=64, intermediate=32)
    case = cases.Case(shape, "layer", 2, in_steps=True, shared=shared)
    works = steps.workloads(workloads.Workload(workloads.random_model(shape, torch.device("cpu")), case, "layer"))
    assert all(torch.equal(*work.ids) == shared and work.x is works[0].x for work in works)
    assert len(torch.cat([work.route_experts for work in works[: 8 if shared else 4]]).unique()) == 32


@pytest.mark.gpu
def test_a_step_is_checked_and_timed():
    case = cases.Case(replace(cases.SMALL, hidden=256), "layer", 2, in_steps=True)
    (row,) = Runner(default_device(), timing.BURST, None).run(
        workloads.random_model(case.shape, default_device()), [case]
    )
    assert 0 < row.error["tetrad"] < 1.2e-2 and 0 < row.floor_us < row.us["tetrad"][0]


@pytest.mark.parametrize("options", [{"start": "logits"}, {"start": "x"}, {"adapters": 3}], ids=str)
def test_what_surrounds_the_experts_is_checked_too(options):
    shape = replace(cases.TP8, experts=8, top_k=2, hidden=256, intermediate=64)
    model = workloads.random_model(shape, default_device())
    plain, work = (workloads.Workload(model, cases.Case(shape, "layer", 4, **own), "layer") for own in ({}, options))
    work.route(plain.ids.flip(0))
    for each in plain, work:
        ours.Tetrad(model).prepare(each)()
        assert 0 < check.own_error(each, "tetrad") < 1.2e-2
    work.out = plain.out
    with pytest.raises(check.WrongResultError):
        check.own_error(work, "tetrad")


def test_tuning_is_timed_beside_peft():
    pytest.importorskip("peft")
    from tetrad.bench import tuning

    case = cases.Case(replace(cases.SMALL, experts=4, top_k=2, hidden=256), "layer", 16)
    figures = tuning.measure(default_device(), timing.BURST, case)
    assert {"tetrad us", "transformers us"} <= figures.keys() and min(figures.values()) > 0
