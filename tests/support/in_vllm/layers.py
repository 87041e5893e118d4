"""vLLM's real MoE layer, loaded through its own weight loaders. Each public function asserts on its rank."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import LoRAConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload, weight_utils
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

import tetrad
import tetrad_vllm
from tetrad.bench import timing
from tetrad.formats.catalog import layer_scheme_name
from tetrad.specs.chips import Target

from support import oracle, samples, writers
from support.engine_formats import FORMATS

WORLD, RANK = int(os.environ["WORLD"]), int(os.environ["OWN_RANK"])
DEVICE = torch.device("cuda:0" if current_platform.is_cuda() else "cpu")
MODEL_CONFIG = SimpleNamespace(dtype=torch.bfloat16, quantization=None, word_embeddings_untied_by_checkpoint=False)
_UNQUANTIZED = "vllm.model_executor.layers.fused_moe.routed_experts.UnquantizedFusedMoEMethod"
_RESOLVE = "vllm.model_executor.layers.fused_moe.routed_experts.resolve_quant_method"
_groups = []


def _gather(self, tensors, dim=0, sizes=None):
    return [self.all_gather(tensor, dim) for tensor in tensors]


def _reduce_scatter(self, tensor, dim=0, sizes=None):
    return self.all_reduce(tensor.clone()).chunk(self.world_size, dim)[self.rank_in_group]


# vLLM's data parallelism needs these two, and has them only for GPUs. Here all ranks have as many tokens.
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather, _reduce_scatter


@contextlib.contextmanager
def engine(split="tp", **parallel):
    """`split` is "tp", "ep", "dp" or "dp+ep"."""
    load_general_plugins()
    sizes = (1, WORLD) if "dp" in split else (WORLD, 1)
    config = VllmConfig()
    if not _groups:
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(WORLD, RANK, f"file://{os.environ['FOLDER']}/store", 0, "gloo")
        workspace.init_workspace_manager(DEVICE)
    config.parallel_config = ParallelConfig(
        tensor_parallel_size=sizes[0],
        data_parallel_size=sizes[1],
        data_parallel_rank=RANK % sizes[1],
        enable_expert_parallel="ep" in split,
        distributed_executor_backend="mp",
        **parallel,
    )
    with set_current_vllm_config(config), torch.no_grad():
        if _groups != [sizes]:
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel(sizes[0], backend="gloo")
            _groups[:] = [sizes]
        yield config


class Model(torch.nn.Module):
    """One expert layer, whose router gives the routes that it is told to."""

    def __init__(self, config, format, sizes=(4, 256, 768), top_k=2, dtype=torch.bfloat16, settings=None, **options):
        super().__init__()
        self.scheme, name, defaults, self.writer = FORMATS[format]
        self.config, self.sizes, self.top_k, self.dtype = config, sizes, top_k, dtype
        quant_config = name and get_quantization_config(name).from_config(defaults | (settings or {}))
        self.formula = {}
        if format == "gpt_oss":
            from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

            options |= {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}
            self.formula = {"activation": "gpt_oss_swiglu"}
        config.compilation_config.static_forward_context.clear()
        with DEVICE:
            self.experts = FusedMoEFactory(
                sizes[0],
                top_k,
                *sizes[1:],
                params_dtype=dtype,
                quant_config=pickle.loads(pickle.dumps(quant_config)),  # as it reaches a worker
                prefix="moe.experts",
                **{"custom_routing_function": lambda **_: self.routes} | options,
            )
            reload.record_metadata_for_reloading(self)
        self.has_bias = options.get("has_bias", False)

    @property
    def layer(self):
        return self.experts.routed_experts

    def fill(self, seed=0, change=lambda tensors: tensors):
        self.weights = samples.layer_weights(*self.sizes, DEVICE, seed, self.scheme)
        self.biases = {
            f"{name}_bias": samples.rows(*w.shape[:2], device=DEVICE, seed=seed + index, dtype=self.dtype)
            for index, (name, w) in enumerate(zip(("gate", "up", "down"), self.weights, strict=True))
            if self.has_bias
        }
        if self.writer is None:
            return self._fill_gpt_oss()
        if not self.layer.moe_config.is_act_and_mul:
            self.weights = None, *self.weights[1:]
        for name, w in zip(writers.NAMES, self.weights, strict=True):
            for e in range(0 if w is None else self.sizes[0]):
                tensors = self.writer(w, e)
                if self.has_bias:
                    tensors["bias"] = self.biases[name.replace("proj", "bias")][e]
                list(self.layer.load_weights((f"{e}.{name}.{suffix}", t) for suffix, t in change(tensors).items()))

    def _fill_gpt_oss(self):
        (gate, up, down), biases = self.weights, list(self.biases.values())
        pairs = {"weight": (gate.codes, up.codes), "weight_scale": (gate.scales, up.scales), "bias": biases[:2]}
        tensors = {f"w13_{suffix}": torch.stack(pair, 2).flatten(1, 2) for suffix, pair in pairs.items()}
        tensors |= {"w2_weight": down.codes, "w2_weight_scale": down.scales, "w2_bias": biases[2]}
        for (name, stack), e in itertools.product(tensors.items(), range(self.sizes[0])):
            parameter = getattr(self.layer, name)
            shard = f"gpt_oss_{name.split('_')[0]}"
            parameter.weight_loader(parameter, stack[e], weight_name=name, shard_id=shard, expert_id=e)

    def load(self, **options):
        self.fill(**options)
        process_weights_after_loading(self, MODEL_CONFIG, DEVICE)
        return self

    def inputs(self, tokens=9, seed=0):
        """The last rows are a CUDA graph's padding."""
        x = samples.rows(tokens, self.sizes[1], device=DEVICE, seed=seed, dtype=self.dtype)
        ids, weights = samples.routing(tokens, self.sizes[0], self.top_k, DEVICE, seed)
        ids[-2:] = -1
        x[-2:] = torch.nan
        return x, ids, weights

    def forward(self, x, ids, weights):
        self.routes, dp = (weights, ids), self.config.parallel_config.data_parallel_size
        across = torch.tensor([len(x)] * dp, dtype=torch.int32) if dp > 1 else None
        with set_forward_context(None, self.config, num_tokens=len(x), num_tokens_across_dp=across):
            return self.experts(x, x.new_empty(len(x), self.sizes[0]))

    def assert_right(self, y, x, ids, weights, **formula):
        expected = oracle.layer(x, self.weights, ids, weights, **self.formula | self.biases | formula)
        oracle.assert_rows(y, expected, oracle.LAYER_TOLERANCE, self.dtype)

    def check(self, **formula):
        inputs = self.inputs(seed=self.config.parallel_config.data_parallel_rank)
        self.assert_right(self(*inputs), *inputs, **formula)


@contextlib.contextmanager
def logged():
    from vllm import logger

    for name in dir(logger):  # forget what was logged once
        getattr(getattr(logger, name), "cache_clear", lambda: None)()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.tetrad").addHandler(handler)
    logging.getLogger("vllm.tetrad").setLevel(logging.INFO)
    yield lines
    logging.getLogger("vllm.tetrad").removeHandler(handler)


def check(format, split="tp", formula=None, **options):
    with engine(split) as config, logged() as lines:
        Model(config, format, **options)
        model = Model(config, format, **options).load()
        assert len(lines) == 1, lines
        assert all(re.search(r"format [\w+]+, .* run on its (pytorch|wgmma) backend", line) for line in lines)
        assert model.layer.local_num_experts == model.sizes[0] // (WORLD if "ep" in split else 1)
        model.check(**formula or {})
        packed = model.layer.quant_method.moe_quant_config.tetrad_runner.layer
        assert f"format {layer_scheme_name(*packed.schemes)}," in lines[0]


def check_ungated(format):
    options = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    with engine() as config:
        with mock.patch.object(type(current_platform), "is_xpu", return_value=True):  # vLLM refuses these on a CPU
            model = Model(config, format, **options)
        model.load().check(activation="relu2")


def check_batched(format, split="tp"):
    """vLLM's own reference dispatcher stands in for DeepEP's, and an all-reduce for its combine."""

    def dispatcher(moe, **_):
        return BatchedPrepareAndFinalize(16, moe.num_local_experts, 1, moe.ep_rank)

    batched = modular_kernel.FusedMoEActivationFormat.BatchedExperts
    with (
        engine(split) as config,
        mock.patch.object(FusedMoEConfig, "activation_format", batched),
        mock.patch("vllm.model_executor.layers.fused_moe.oracle.base.maybe_make_prepare_finalize", dispatcher),
    ):
        model = Model(config, format).load()
        assert type(model.layer.quant_method.moe_kernel.fused_experts).__name__ == "TetradBatchedExperts"
        model.check()


def check_weights_on_the_input():
    with engine() as config:
        model = Model(config, "int4", top_k=1, apply_router_weight_on_input=True).load()
        x, ids, weights = model.inputs()
        model.assert_right(model(x, ids, weights), x * weights.to(x.dtype), ids, torch.ones_like(weights))


def check_input_format(format, input_format):
    """The tests of `Experts` hold its quantized activations to float64."""
    with engine() as config, mock.patch.dict(os.environ, TETRAD_INPUT_FORMAT=input_format), logged() as lines:
        model = Model(config, format, sizes=(4, 384, 128))
        memory = next(model.layer.parameters()).data_ptr()
        inputs = model.load().inputs()
        experts = tetrad.Experts(*model.weights, input_format=input_format, **model.formula | model.biases)
        oracle.assert_same_bits(model(*inputs), experts(*inputs))
        assert f"{input_format} activations" in lines[0] and model.layer.w13_weight.data_ptr() == memory


def check_input_format_is_refused():
    for value, message in ("nvfp4", "needs nvfp4 weights.*TETRAD_INPUT_FORMAT"), ("fp6", "TETRAD_INPUT_FORMAT must be"):
        with (
            engine() as config,
            mock.patch.dict(os.environ, TETRAD_INPUT_FORMAT=value),
            pytest.raises(ValueError, match=message),
        ):
            Model(config, "int4")


def check_quantizing(format, split="tp", **options):
    dtype = options.get("dtype", torch.bfloat16)

    def plain(w, expert):
        return {"weight": oracle.values(w, expert).to(dtype)}

    with (
        engine(split) as config,
        mock.patch.dict(os.environ, TETRAD_QUANTIZE=format),
        mock.patch.dict(FORMATS, plain=("int4_row", None, {}, plain)),
    ):
        model = Model(config, "plain", **options).load()
        model.weights = [tetrad.quantize(oracle.values(w, slice(None)).to(dtype), format) for w in model.weights]
        model.check()
        with pytest.raises(RuntimeError, match="cannot be reloaded"):
            model.fill()
        with pytest.raises(ValueError, match="TETRAD_QUANTIZE is for a model in 16 bits"):
            Model(config, "int4")
        with pytest.raises(ValueError, match=r"TETRAD_QUANTIZE cannot apply .* 264 columns are no multiple"):
            Model(config, "plain", sizes=(4, 264, 256))


def check_batch_invariance():
    with engine() as config, mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"), logged() as lines:
        model = Model(config, "int4", sizes=(4, 2048, 256)).load()
        inputs = model.inputs(300)
        y = model(*inputs)
        for rows in slice(0, 1), slice(5, 12), slice(100, 190):
            oracle.assert_same_bits(model(*(each[rows] for each in inputs)), y[rows])
        assert (
            "batch-invariant" in lines[0]
            and model.layer.quant_method.moe_quant_config.tetrad_runner.layer.batch_invariant
        )


def _allocations_so_far():
    """A count, since the bytes in use also fall whenever an earlier test's model is collected."""
    return torch.cuda.memory_stats()["allocation.all.allocated"] if DEVICE.type == "cuda" else 0


def check_workspace():
    """The output lies on workspace13, as under an all-to-all. Scratch comes from workspace2 alone."""
    with engine() as config:
        model = Model(config, "int4").load()
        (x, ids, weights), layer = model.inputs(40), model.layer
        impl = layer.quant_method.moe_kernel.impl
        sizes = impl.fused_experts.moe_problem_size(x, layer.w13_weight, layer.w2_weight, ids)
        first, second, out, _ = impl._allocate_buffers(x.dtype, DEVICE, 40, *sizes[1:], 4, 4, None, layer.activation)
        assert first.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
        second.fill_(torch.nan), out.fill_(torch.nan)
        arguments = {"topk_weights": weights, "topk_ids": ids, "expert_map": None, "expert_tokens_meta": None}
        arguments |= {"w1": layer.w13_weight, "w2": layer.w2_weight, "apply_router_weight_on_input": False}
        if DEVICE.type == "cuda":
            model(x, ids, weights)
        before = _allocations_so_far()
        impl.fused_experts.apply(output=out, hidden_states=x, workspace13=first, workspace2=second, **arguments)
        assert _allocations_so_far() == before
        model.assert_right(out, x, ids, weights)


def _replayable(model, inputs):
    """On a GPU, a CUDA graph of the layer."""
    if DEVICE.type == "cpu":
        return lambda: model(*inputs)
    model(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(*inputs)
    return lambda: (y.fill_(torch.nan), graph.replay(), y.clone())[-1]


def check_reloading(format, mode, split="tp", **options):
    """Weights A, then B, then A again, after a start from dummy weights."""
    with engine(split) as config, mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode):
        model = Model(config, format, **options)
        for name, parameter in model.named_parameters():
            weight_utils.initialize_single_dummy_weight(parameter, name=name)
        process_weights_after_loading(model, MODEL_CONFIG, DEVICE)
        inputs, results = model.inputs(), []
        replay = _replayable(model, inputs)
        addresses = model.layer.w13_weight.data_ptr(), model.layer.w2_weight.data_ptr()
        for seed in 0, 1, 0:
            reload.start_reload(model)
            assert direct.direct_reload_active(model) == (mode == "direct")
            model.fill(seed)
            reload.finish_reload(model, MODEL_CONFIG, DEVICE)
            assert addresses == (model.layer.w13_weight.data_ptr(), model.layer.w2_weight.data_ptr())
            results.append(replay())
            model.assert_right(results[-1], *inputs)
        oracle.assert_same_bits(results[0], results[2])


def check_moving_rows(format):
    with engine() as config:
        model = Model(config, format).load()
        _, ids, _ = inputs = model.inputs()
        replay, order = _replayable(model, inputs), torch.tensor([2, 0, 3, 1], device=DEVICE)
        before = replay()
        rows = list(model.layer.get_expert_weights())
        assert len(rows) == 2 and model.layer.quant_method.supports_eplb
        for each in rows:
            each[order] = each.clone()
        ids.copy_(torch.where(ids < 0, ids, order[ids]))
        oracle.assert_same_bits(replay(), before)


def check_load_balancing(format):
    """vLLM's own rearrangement moves experts between the ranks."""
    from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    with engine("ep") as config:
        model = Model(config, format).load()
        x, ids, weights = model.inputs()
        rows, group = list(model.layer.get_expert_weights()), distributed.get_ep_group().cpu_group
        old, new = torch.arange(4)[None], torch.tensor([[3, 0, 1, 2]])
        buffers = [torch.empty_like(each) for each in rows]
        with mock.patch("torch.accelerator.synchronize"), mock.patch("torch.accelerator.current_stream"):
            rearrange_expert_weights_inplace(
                old, new, [rows], buffers, group, TorchDistGlooStagedEplbCommunicator(group)
            )
        slots = torch.where(ids < 0, ids, new[0].argsort().int()[ids])
        model.assert_right(model(x, slots, weights), x, ids, weights)


def check_memory(format):
    with engine() as config:
        layer = Model(config, format, sizes=(4, 1024, 512)).load().layer
        held = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in layer.parameters()}
        assert sum(held.values()) < 1.02 * (layer.w13_weight.nbytes + layer.w2_weight.nbytes)


def check_stays_stock(format, reason, lora=None, backend="auto", **options):
    load_general_plugins()
    stock = get_quantization_config(FORMATS[format][1]).__bases__[1]
    with (
        engine() as config,
        logged() as lines,
        mock.patch.object(stock, "get_quant_method", return_value=None) as asked,
    ):
        config.lora_config, config.kernel_config.moe_backend = lora and LoRAConfig(**lora), backend
        with mock.patch(_UNQUANTIZED, side_effect=StopIteration), pytest.raises(StopIteration):
            Model(config, format, **options)
        assert asked.call_count == 1 and len(lines) == 1 and "stock kernel" in lines[0] and reason in lines[0], lines


def check_other_quantization(name, reason):
    with (
        engine(),
        logged() as lines,
        mock.patch(_RESOLVE, side_effect=StopIteration),
        mock.patch(_UNQUANTIZED, side_effect=StopIteration),
        pytest.raises(StopIteration),
        DEVICE,
    ):
        quant_config = name and get_quantization_config(name)(is_checkpoint_fp8_serialized=True)
        FusedMoEFactory(4, 2, 256, 256, params_dtype=torch.bfloat16, quant_config=quant_config, prefix="moe.experts")
    assert len(lines) == 1 and "stock kernel" in lines[0] and reason in lines[0], lines


def check_native(format, arch, kernel, aiter=True):
    """`kernel` is vLLM's default on that chip, if it is a native one."""
    with (
        mock.patch.object(Target, "of", return_value=Target("this chip", arch, 100)),
        mock.patch("vllm._aiter_ops.rocm_aiter_ops.is_fused_moe_enabled", return_value=aiter),
    ):
        for switch in "auto", "1":
            with mock.patch.dict(os.environ, TETRAD_VLLM=switch):
                load_general_plugins()
                tetrad_vllm.register()
            if kernel and switch == "auto":
                check_stays_stock(format, f"TETRAD_VLLM=auto yields to {kernel} on this chip")
                continue
            with engine() as config, logged() as lines:
                assert type(Model(config, format).layer.quant_method).__name__.startswith("Tetrad")
            assert len(lines) == 1 + bool(kernel) and (not kernel or f"takes the place of {kernel}" in lines[0]), lines


def check_offloading():
    """As under --cpu-offload-gb. vLLM offloads nothing without a GPU, so there this does as it would."""
    from vllm.model_executor.offloader.uva import UVAOffloader

    with engine() as config:
        model = Model(config, "int4", sizes=(4, 1024, 1024))
        UVAOffloader(1 << 30).wrap_modules(iter([model]))
        for parameter in model.parameters() if DEVICE.type == "cpu" else ():
            parameter.data, parameter._vllm_is_uva_offloaded = parameter.data.clone(), True
        model.fill()
        before = torch.cuda.memory_allocated()
        process_weights_after_loading(model, MODEL_CONFIG, DEVICE)
        packed = model.layer.w13_weight, model.layer.w2_weight
        assert torch.cuda.memory_allocated() - before < packed[1].nbytes
        # On a GPU, vLLM has seen that the mark was gone, offloaded them and put it back.
        assert all(hasattr(each, "_vllm_is_uva_offloaded") == (DEVICE.type == "cuda") for each in packed)
        for tokens in 3, 40:
            inputs = model.inputs(tokens)
            model.assert_right(model(*inputs), *inputs)


def check_refuses(format, suffix, value, message):
    with engine() as config, pytest.raises(ValueError, match=f"Tetrad cannot load moe.experts: .*{message}"):
        Model(config, format).load(change=lambda tensors: tensors | {suffix: torch.full_like(tensors[suffix], value)})


def check_misstated(format, scheme):
    """The tensors are in another scheme than the config says."""
    with engine() as config, pytest.raises(ValueError, match=r"cannot load moe\.experts: with the config's bits"):
        model = Model(config, format)
        model.scheme = scheme
        model.fill()


def check_deepseek(expert_dtype, algorithm):
    """These two are in the model's config, beside the quantization's."""
    _, name, stated, _ = FORMATS["deepseek_v4"]
    with (
        engine() as config,
        logged() as lines,
        mock.patch.multiple(get_quantization_config(name), expert_dtype=expert_dtype, moe_quant_algo=algorithm),
        mock.patch.dict(FORMATS, exported=("nvfp4", name, stated, writers.modelopt)),
        mock.patch(_RESOLVE, side_effect=StopIteration),
    ):
        if expert_dtype == "fp4":
            return Model(config, "exported").load().check()
        with pytest.raises(StopIteration):
            Model(config, "deepseek_v4")
        assert "stock kernel, because they are fp8" in lines[0]


def time_beside_experts():
    """Microseconds for a Kimi EP8 rank under CUDA graphs, by tokens: vLLM's layer, and `Experts` called directly."""
    with engine() as config:
        model = Model(config, "int4", sizes=(48, 7168, 2048), top_k=8).load()
        experts, times = tetrad.Experts(*model.weights), {}
        for tokens in 4, 40, 256, 2048:
            inputs = samples.rows(tokens, 7168, device=DEVICE), *samples.routing(tokens, 48, 8, DEVICE)
            oracle.assert_same_bits(y := _replayable(model, inputs)(), experts(*inputs))
            model.assert_right(y, *inputs)
            graphs = [timing.as_graph(functools.partial(layer, *inputs)) for layer in (model, experts)]
            a, b, c, d = (timing.microseconds(graph, DEVICE, timing.SUSTAINED) for graph in graphs + graphs[::-1])
            times[tokens] = (a + d) / 2, (b + c) / 2
        return times


def check_versions():
    import vllm

    with mock.patch.object(vllm, "__version__", "0.36.0"), logged() as lines:
        with pytest.raises(
            RuntimeError, match=r"tested with vLLM 0\.34 and 0\.35, and this is 0\.36\.0.*TETRAD_VLLM=force"
        ):
            tetrad_vllm.register()
        with mock.patch.dict(os.environ, TETRAD_VLLM="force"):
            tetrad_vllm.register()
        assert "this is 0.36.0" in lines[0]
    assert "TETRAD_VLLM" in vllm.envs.compile_factors()
