"""The benchmark's engines. Their own kernels need a GPU, so on a CPU the plugin stands in for them."""

from dataclasses import replace

from tetrad.bench import cases, timing, workloads
from tetrad.bench.runner import Runner
from tetrad.specs.chips import default_device


def check_rows(rival, scheme, adapters=0):
    """Returns the name of the engine's kernel."""
    shape = replace(cases.SMALL, experts=8, hidden=256, top_k=2, scheme=scheme.removesuffix(" gpt-oss"))
    shape = replace(shape, gpt_oss=shape.scheme != scheme)
    listed = [cases.Case(shape, "layer", tokens, start="logits", adapters=adapters) for tokens in (1, 9)]
    model = workloads.random_model(shape, default_device())
    *rows, alone = Runner(default_device(), timing.BURST, rival).run(model, [*listed, cases.Case(shape, "masked", 2)])
    assert all(0 < row.error[rival] < 0.3 and row.us[rival][0] > 0 for row in rows) and rival not in alone.us
    assert default_device().type == "cuda" or all(row.error[rival] < 1.2e-2 for row in rows)
    return rows[0].rival_kernel
