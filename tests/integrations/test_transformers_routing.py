"""A model from `from_pretrained` selects with Tetrad's kernel where that gives what its own router does."""

import copy
import pickle

import pytest
import torch
import transformers

import tetrad
from tetrad.integrations.transformers import routing

from support import moe_blocks, samples, tiny_models, writers

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
MUST_MATCH = "deepseek_v3 deepseek_v4 glm4_moe gpt_oss granitemoe minimax_m2 mixtral qwen3_5_moe qwen3_moe"
MUST_NOT = "gemma4 inkling kolibri1 llama4 longcat_flash phimoe zaya"


def taken(model):
    slots = "forward", "_old_forward"
    return [each for each in model.modules() if any(isinstance(vars(each).get(s), routing.Routing) for s in slots)]


def assert_routes_alike(module, *arguments):
    """Except where the model's own rounding makes a tie."""
    own, ours = type(module).forward(module, *arguments), module(*arguments)
    own, ours = (dict(zip(module.forward.match.results, each, strict=True)) for each in (own, ours))
    assert ours["logits"].dtype == own["logits"].dtype and ours["ids"].dtype == own["ids"].dtype
    torch.testing.assert_close(ours["logits"], own["logits"], atol=1e-4, rtol=1e-4)
    spread = [
        torch.zeros(own["logits"].shape).scatter(1, e["ids"].cpu(), e["weights"].float().cpu()) for e in (own, ours)
    ]
    assert torch.isclose(*spread, rtol=0.02, atol=1e-6).all(1).float().mean() > 0.9


@pytest.mark.parametrize(("folder", "file", "name"), [each for each in moe_blocks.blocks() if "_VL" not in each.id])
def test_every_router_is_matched_or_left_alone(folder, file, name):
    for otherwise in False, True:
        config = moe_blocks.small(moe_blocks.config_for(folder, name), otherwise)
        block = moe_blocks.build(folder, file, name, config, layer=5).bfloat16()
        routing.install(block, ["experts"], torch.bfloat16)
        if folder in MUST_MATCH.split() or folder in MUST_NOT.split():
            assert len(taken(block)) == (folder in MUST_MATCH.split())
        torch.manual_seed(0)
        for tensor in block.state_dict().values():  # only now, so a copy would be stale
            tensor.copy_(torch.randn(tensor.shape) / 8)
        for module in taken(block):
            calls = []
            hook = module.register_forward_pre_hook(lambda _, arguments, calls=calls: calls.append(arguments))
            block(samples.rows(200, moe_blocks.HIDDEN)[None])
            hook.remove()
            assert_routes_alike(module, *calls[0])


@pytest.fixture
def model(tmp_path, real_device):
    return tetrad.from_pretrained(writers.save(tmp_path, *tiny_models.qwen3()[1:]), device=real_device)


def test_names_and_router_logits_are_the_models_own(model):
    gates = taken(model)
    assert gates == [layer.mlp.gate for layer in model.model.layers]
    assert "model.layers.1.mlp.gate.weight" in model.state_dict()
    ours = model(PROMPT.to(model.device), output_router_logits=True)
    for gate in gates:
        del gate.forward
    own = model(PROMPT.to(model.device), output_router_logits=True)
    assert len(ours.router_logits) == 2 and torch.equal(ours.router_logits[0], own.router_logits[0])
    torch.testing.assert_close(ours.aux_loss, own.aux_loss, rtol=0.05, atol=0)


def test_a_copy_routes_with_its_own_tensors(model):
    gate, x = model.model.layers[0].mlp.gate, samples.rows(200, 128).to(model.device)
    for copied in copy.deepcopy(gate), pickle.loads(pickle.dumps(gate)):
        copied.weight.neg_()
        assert torch.equal(copied(x)[0], -gate(x)[0])
        assert_routes_alike(copied, x)


def test_what_only_the_models_code_knows_goes_to_it(model):
    gate, x = model.model.layers[0].mlp.gate, samples.rows(5, 128).to(model.device)
    gate.requires_grad_(True)(x)[1][:, 0].sum().backward()
    assert gate.weight.grad.any()
    gate.requires_grad_(False).top_k = 3
    assert gate(x)[2].shape == (5, 3)


def test_a_capped_logit_is_no_match():
    class Capped(transformers.models.mixtral.modeling_mixtral.MixtralTopKRouter):
        def forward(self, x):
            logits = torch.nn.functional.linear(x, self.weight).clamp(max=self.cap)
            weights, ids = logits.topk(self.top_k)
            return logits, weights.softmax(1), ids

    module = Capped(transformers.MixtralConfig(hidden_size=64)).bfloat16()
    for module.cap, matches in (torch.inf, True), (50.0, False):
        assert (routing.find_match(module, torch.bfloat16) is not None) == matches
