"""Every kernel on small, ragged problems, for compute-sanitizer to watch."""

import torch

import tetrad
from tetrad.backends.cuda import tiling
from tetrad.backends.cuda.backend import CudaBackend
from tetrad.formats.catalog import SCHEMES
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.packing.weight import layout_of
from tetrad.runtime import call_cache, choice
from tetrad.specs.chips import Target

from support import oracle, samples


def gpu(*values):
    return [value.to("cuda") for value in values]


for experts, hidden, intermediate, tokens in (4, 96, 32, 8), (2, 2080, 160, 3), (3, 160, 96, 1), (2, 160, 1056, 140):
    weights, x = samples.layer_weights(experts, hidden, intermediate), samples.rows(tokens, hidden)
    ids, router_weights = samples.routing(tokens, experts, 2)
    ids[0, 0] = -1
    bias, expert_map = samples.rows(experts, hidden), torch.arange(experts).int()
    layer = tetrad.Experts(*weights, down_bias=bias).cuda()
    y = layer(*gpu(x, ids, router_weights, expert_map))
    oracle.assert_rows(y.cpu(), oracle.layer(x, weights, ids, router_weights, down_bias=bias), oracle.LAYER_TOLERANCE)

    counts = samples.ints([tokens, 0, 1, tokens][-experts:])
    grouped, counts, x, ids = gpu(x.repeat(experts, 1, 1), counts, x, ids)
    layer.masked(grouped, counts)
    for n in 65, 256:
        p = tetrad.pack(samples.weight(experts, n, hidden)).to("cuda")
        tetrad.grouped_masked(grouped, p, counts)
        tetrad.grouped_contiguous(x, p, ids[:, 0].sort().values)
        for block_m in 8, 100:
            tetrad.indexed(x, p, *tetrad.align(ids, experts, block_m), top_k=2, block_m=block_m)

for scheme, dtype in samples.COVERING:
    hidden, intermediate = (384, 128) if SCHEMES[scheme].group else (386, 66)
    weights, x = samples.layer_weights(2, hidden, intermediate, scheme=scheme), samples.rows(9, hidden, dtype=dtype)
    for tokens in 9, 2:
        tetrad.Experts(*weights).cuda()(*gpu(x[:tokens], *samples.routing(tokens, 2, 2)))

for m, n, k in (1, 385, 1184), (4, 33, 96):
    tetrad.linear(*gpu(samples.rows(m, k), tetrad.pack(samples.weight(1, n, k)), samples.rows(n)))

for m, n, k in (5, 385, 1184), (41, 260, 640), (131, 130, 384):
    x, bias, p = gpu(samples.rows(m, k), samples.rows(n), tetrad.pack(samples.weight(1, n, k)))
    backend = choice.backend(x.device, UNQUANTIZED)
    cuts = tiling.candidates(backend.gpu.config, layout_of(p), m, 132) if isinstance(backend, CudaBackend) else [None]
    for cut in cuts:
        tiling.choose = lambda *_, cut=cut: cut
        call_cache.forget_all()
        tetrad.linear(x, p, bias)

for format in "mxfp4", "nvfp4":
    experts = tetrad.Experts(*samples.layer_weights(2, 288, 96, scheme=format), input_format=format).cuda()
    experts(*gpu(samples.rows(9, 288), *samples.routing(9, 2, 2)))
    experts.masked(*gpu(samples.rows(2, 5, 288), samples.ints([5, 1])))

for scheme in ("int4_g32", "mxfp4") if choice.choose(Target.of(x.device)).name == "wgmma" else ():
    weights, fp8 = samples.layer_weights(2, 2080, 96, scheme=scheme), {"input_format": "fp8"}
    experts, (x, scales) = tetrad.Experts(*weights, **fp8).cuda(), gpu(samples.rows(70, 2080), torch.ones(2, 35, 17))
    experts(x, *gpu(*samples.routing(70, 2, 2)))
    experts(*gpu(samples.rows(181, 2080), *samples.routing(181, 2, 2)))
    experts.masked(x.view(2, 35, -1).to(torch.float8_e4m3fn), samples.ints([35, 1], "cuda"), x_scale=scales)
    tetrad.grouped_contiguous(x, tetrad.pack(weights[0]).to("cuda"), samples.ints([1] * 70, "cuda"), **fp8)

for experts, groups in (5, None), (70, (7, 3)):
    vectors = dict.fromkeys(["bias", "selection_bias", "expert_scale"], torch.ones(experts))
    tetrad.Router(samples.rows(experts, 64), 5, groups=groups, **vectors).cuda()(*gpu(samples.rows(3, 64)))

for scheme in "int4_g32", "nvfp4":
    experts = tetrad.Experts(*samples.layer_weights(3, 160, 96, scheme=scheme)).cuda()
    x, ids, router_weights = gpu(samples.rows(37, 160), *samples.routing(37, 3, 2))
    options = {"adapters": tetrad.Adapters(experts, 2, 5).requires_grad_()}
    for tokens in 2, 37:
        options["adapter_ids"] = ids[:tokens, 0] - 1
        experts(x[:tokens], ids[:tokens], router_weights[:tokens], **options)
    experts(x.requires_grad_(), ids, router_weights.requires_grad_(), **options).sum().backward()

torch.cuda.synchronize()
print("all cases ran")
