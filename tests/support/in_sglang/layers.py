"""SGLang's real MoE layer, loaded through its own weight loaders. Each public function asserts on its rank."""

import contextlib
import copy
import itertools
import logging
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import distributed, plugins, runtime_context
from sglang.srt.layers import quantization
from sglang.srt.layers.moe import token_dispatcher, utils
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.server_args import ServerArgs

import tetrad_sglang
from tetrad.integrations.sglang import takeover
from tetrad.specs.chips import Target

from support import oracle, samples
from support.engine_formats import FORMATS

WORLD, RANK = int(os.environ["WORLD"]), int(os.environ["OWN_RANK"])
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
NAMES = {"auto_gptq": "gptq_marlin", "auto_awq": "awq", "gpt_oss_mxfp4": "mxfp4", "inc": "auto-round"}
DEFAULTS = {"mxfp4": {"quant_method": "mxfp4"}, "auto-round": {"sym": True}}
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
_engines = itertools.count()


@contextlib.contextmanager
def engine(split="tp", **options):
    plugins.load_plugins()
    ep_size = WORLD if split == "ep" else 1
    arguments = ServerArgs(model_path="dummy", device=DEVICE.type, tp_size=WORLD, ep_size=ep_size, **options)
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=RANK))
    store = f"file://{os.environ['FOLDER']}/store{next(_engines)}"
    distributed.init_distributed_environment(WORLD, RANK, store, 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    try:
        utils.initialize_moe_config()
        with torch.no_grad():
            yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextlib.contextmanager
def logged():
    takeover._log_once.cache_clear()
    lines, handler, logger = [], logging.Handler(), logging.getLogger("sglang.tetrad")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)


class Model(torch.nn.Module):
    def __init__(self, format, sizes=(4, 256, 768), top_k=2, settings=None, layer=FusedMoE, **options):
        super().__init__()
        self.scheme, name, defaults, self.writer = FORMATS[format]
        name = NAMES.get(name, name)
        stated = copy.deepcopy(DEFAULTS.get(name, {}) | defaults | (settings or {}))
        config = quantization.QUANTIZATION_METHODS[name].from_config(stated)
        if format == "beside_fp8":
            config.is_fp4_experts = True  # as SGLang's loader does
        self.sizes, self.top_k, self.formula, self.biases = sizes, top_k, {}, {}
        if format == "gpt_oss":
            options, self.formula = GPT_OSS | options, {"activation": "gpt_oss_swiglu"}
        options = {"reduce_results": True, "serves_fused_mxfp4": False, "params_dtype": torch.bfloat16} | options
        with DEVICE:
            self.experts = layer(
                num_experts=sizes[0],
                hidden_size=sizes[1],
                intermediate_size=sizes[2],
                layer_id=0,
                top_k=top_k,
                quant_config=config,
                prefix="moe.experts",
                **options,
            )

    def fill(self, seed=0, skipped=None):
        """As a model's load_weights does."""
        self.weights = samples.layer_weights(*self.sizes, DEVICE, seed, self.scheme)
        if self.writer is None:
            return self._fill_gpt_oss(seed)
        if not self.experts.moe_runner_config.is_gated:
            self.weights = None, *self.weights[1:]
        parameters, by_shard = dict(self.named_parameters()), dict(zip(("w1", "w3", "w2"), self.weights, strict=True))
        mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", self.sizes[0])
        for prefix, _, expert, shard in mapping:
            if by_shard[shard] is None or expert == skipped:
                continue
            for suffix, tensor in self.writer(by_shard[shard], expert).items():
                parameter = parameters[prefix + suffix]
                parameter.weight_loader(parameter, tensor, prefix + suffix, shard_id=shard, expert_id=expert)

    def _fill_gpt_oss(self, seed):
        from sglang.srt.models.gpt_oss import GptOssForCausalLM

        (gate, up, down), names = self.weights, ("gate_bias", "up_bias", "down_bias")
        self.biases = {
            name: samples.rows(*w.shape[:2], device=DEVICE, seed=seed + index)
            for index, (name, w) in enumerate(zip(names, self.weights, strict=True))
        }
        *pair, down_bias = self.biases.values()
        pairs = {"blocks": (gate.codes, up.codes), "scales": (gate.scales, up.scales), "bias": pair}
        tensors = {f"gate_up_proj_{suffix}": torch.stack(pair, 2).flatten(1, 2) for suffix, pair in pairs.items()}
        tensors |= {"down_proj_blocks": down.codes, "down_proj_scales": down.scales, "down_proj_bias": down_bias}
        self.config = SimpleNamespace(num_local_experts=self.sizes[0], intermediate_size=self.sizes[2])
        self._is_on_this_pp_rank = lambda _: True
        GptOssForCausalLM._load_mxfp4_experts_weights(self, [(f"experts.{name}", t) for name, t in tensors.items()])

    def load(self, **options):
        self.fill(**options)
        DefaultModelLoader.postprocess_weights(self, DEVICE)
        return self

    def inputs(self, tokens=9):
        """The last rows are a CUDA graph's padding."""
        x = samples.rows(tokens, self.sizes[1], device=DEVICE, dtype=self.experts.params_dtype)
        ids, weights = samples.routing(tokens, self.sizes[0], self.top_k, DEVICE)
        ids[-2:], x[-2:] = -1, torch.nan
        return x, ids.int(), weights

    def forward(self, x, ids, weights):
        return self.experts(x, StandardTopKOutput(weights, ids, None))

    def assert_right(self, y, x, ids, weights, **formula):
        expected = oracle.layer(x, self.weights, ids, weights, **self.formula | self.biases | formula)
        oracle.assert_rows(y, expected, oracle.LAYER_TOLERANCE, x.dtype)

    def check(self, **formula):
        inputs = self.inputs()
        self.assert_right(self(*inputs), *inputs, **formula)


def check(format, split="tp", formula=None, **options):
    with engine(split), logged() as lines:
        Model(format, **options)
        model = Model(format, **options).load()
        assert len(lines) == 1 and re.search(r"format [\w+]+, .* run on its (pytorch|wgmma) backend", lines[0]), lines
        model.check(**formula or {})


def check_fused_shared_expert(split):
    """It is the last expert, of which each rank has a copy; with expert parallelism the ranks then share its weight."""
    with engine(split):
        model = Model("int4", sizes=(5, 256, 256), top_k=3, num_fused_shared_experts=1).load()
        x, ids, weights = (each[:-2] for each in model.inputs())
        ids[:, :2], ids[:, 2] = ids[:, :2] % 4, 4
        shares = weights.new_tensor([1, 1, 1 / WORLD if split == "ep" else 1])
        model.assert_right(model(x, ids, weights * shares), x, ids, weights)


def check_routed_scale(on_cuda):
    with engine(), mock.patch("tetrad.integrations.sglang.method.is_cuda", return_value=on_cuda):
        model = Model("int4", routed_scaling_factor=2.5).load()
        x, ids, weights = model.inputs()
        assert not model.experts.should_fuse_routed_scaling_factor_in_topk
        model.assert_right(model(x, ids, weights), x, ids, weights * (2.5 if on_cuda else 1))


def check_weights_on_the_input():
    with engine():
        model = Model("int4", top_k=1, apply_router_weight_on_input=True).load()
        x, ids, weights = model.inputs()
        model.assert_right(model(x, ids, weights), x * weights.to(x.dtype), ids, torch.ones_like(weights))


class _OneRankOfDeepEP:
    """What DeepEP's two dispatchers hand over and expect, without the network."""

    def __init__(self, experts, low_latency):
        self.experts, self.low_latency = experts, low_latency

    def dispatch(self, hidden_states, topk_output):
        ids, weights = topk_output.topk_ids.long(), topk_output.topk_weights
        if not self.low_latency:
            return token_dispatcher.DeepEPNormalDispatchOutput(hidden_states, None, ids, weights, [])
        self.routes = [(ids == expert).nonzero().T for expert in range(self.experts)]
        rows = hidden_states.new_full((self.experts, 32, hidden_states.shape[1]), torch.nan)
        for own, (tokens, _) in zip(rows, self.routes, strict=True):
            own[: len(tokens)] = hidden_states[tokens]
        counts = ids.new_tensor([len(tokens) for tokens, _ in self.routes], dtype=torch.int32)
        return token_dispatcher.DeepEPLLDispatchOutput(rows, None, ids, weights, counts, 8)

    def combine(self, combine_input):
        rows, _, weights = combine_input
        if not self.low_latency:
            assert combine_input.format.name == "DEEPEP_NORMAL"
            return rows
        assert combine_input.format.name == "DEEPEP_LL"
        total = weights.new_zeros(len(weights), rows.shape[2])
        for own, (tokens, slots) in zip(rows, self.routes, strict=True):
            total.index_add_(0, tokens, own[: len(tokens)] * weights[tokens, slots, None])
        return total.to(rows.dtype)


def check_deepep(format, low_latency):
    """The model applies the routed scale after DeepEP, on CUDA too."""
    dispatcher = _OneRankOfDeepEP(4, low_latency)
    with (
        engine(moe_a2a_backend="deepep"),
        mock.patch(f"{FusedMoE.__module__}.create_moe_dispatcher", return_value=dispatcher),
        mock.patch("tetrad.integrations.sglang.method.is_cuda", return_value=True),
    ):
        model = Model(format, layer=DeepEPMoE, routed_scaling_factor=2.5).load()
        asking = SimpleNamespace(quant_config=None, runner_backend=model.experts.runner_backend)
        assert utils.get_deepep_output_dtype(asking).value == "bf16"
        model.check()


def check_updates(format, **options):
    with engine():
        model = Model(format, **options).load()
        addresses, inputs = [each.data_ptr() for each in model.parameters() if each.numel()], model.inputs()
        first = model(*inputs)
        call = _replayable(model, inputs)
        for seed in 1, None, 0:  # None is an update of other layers
            DefaultModelLoader.restore_weights_before_loading(model, DEVICE)
            if seed is not None:
                model.fill(seed)
            DefaultModelLoader.postprocess_weights(model, DEVICE)
            assert addresses == [each.data_ptr() for each in model.parameters() if each.numel()]
            model.assert_right(call(), *inputs)
        oracle.assert_same_bits(call(), first)


def _replayable(model, inputs):
    if DEVICE.type == "cpu":
        return lambda: model(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(*inputs)
    return lambda: (graph.replay(), y)[1]


def check_updates_that_are_refused():
    with engine():
        model = Model("int4").load()
        with pytest.raises(RuntimeError, match=r"moe\.experts is packed.*begin_weight_update"):
            model.fill()
        model.check()
        DefaultModelLoader.restore_weights_before_loading(model, DEVICE)
        with pytest.raises(ValueError, match=r"update of moe\.experts lacks some of the codes of w13"):
            model.load(skipped=2)
        model.load(seed=1).check()
        DefaultModelLoader.restore_weights_before_loading(model, DEVICE)
        model.experts.w2_weight_packed.data.fill_(1)
        with pytest.raises(RuntimeError, match=r"overwritten moe\.experts without its weight loader"):
            DefaultModelLoader.postprocess_weights(model, DEVICE)


def check_moving_experts():
    """As load balancing does."""
    with engine():
        model = Model("modelopt").load()
        for name, parameter in model.experts.named_parameters():
            if utils.filter_moe_weight_param_global_expert(name, parameter, 4):
                parameter.data.copy_(parameter.flip(0))
        x, ids, weights = (each[:-2] for each in model.inputs())
        model.assert_right(model(x, 3 - ids, weights), x, ids, weights)


def check_batch_invariance():
    with engine(enable_deterministic_inference=True), logged() as lines:
        model = Model("int4", sizes=(4, 2048, 256)).load()
        inputs = model.inputs(100)
        oracle.assert_same_bits(model(*(each[:1] for each in inputs)), model(*inputs)[:1])
        assert "batch-invariant" in lines[0]


def check_stays_stock(format, reason, server=None, **options):
    name = FORMATS[format][1]
    stock = quantization.QUANTIZATION_METHODS[NAMES.get(name, name)]
    with engine(**server or {}), logged() as lines:
        with mock.patch.object(stock, "get_quant_method", side_effect=StopIteration), pytest.raises(StopIteration):
            Model(format, **options)
        assert len(lines) == 1 and "stock kernel" in lines[0] and reason in lines[0], lines


def check_not_quantized():
    with engine(), logged() as lines:
        FusedMoE(4, 64, 64, 0, top_k=2, params_dtype=torch.bfloat16)
        assert len(lines) == 1 and "does not quantize them" in lines[0], lines


def check_native(format, arch, kernel):
    with engine(), mock.patch.object(Target, "of", return_value=Target("this chip", arch, 100)), logged() as lines:
        layer = Model(format).experts
        assert len(lines) == 1 + bool(kernel) and (not kernel or f"takes the place of {kernel}" in lines[0]), lines
        yielding = pytest.raises(takeover.UnsupportedError, match=f"auto yields to {kernel}")
        with yielding if kernel else contextlib.nullcontext():
            takeover._own_method(layer.quant_config, layer, "moe.experts", False, yields_to_native=True)


def check_versions():
    with mock.patch("sglang.__version__", "1.1.0"), logged() as lines, mock.patch.object(plugins, "_plugins_loaded", 0):
        with pytest.raises(SystemExit, match=r"tested with SGLang 1\.0, and this is 1\.1\.0.*TETRAD_SGLANG=force"):
            plugins.load_plugins()
        with mock.patch.dict(os.environ, TETRAD_SGLANG="force"), mock.patch.object(plugins.HookRegistry, "register"):
            tetrad_sglang.register()
        assert "this is 1.1.0" in lines[0]
