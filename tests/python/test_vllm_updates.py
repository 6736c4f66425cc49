"""Weights on their way into vLLM's layers: the first load, reloads and EPLB."""

import pytest
import torch
from safetensors.torch import load_file
from vllm_models import DEVICE, Loaded, X, configure, expected, is_close, quantize, saved

from vllm.model_executor.model_loader.reload.inplace import reload_weights  # isort: skip
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests  # isort: skip

from moekit.engines.vllm import finish_all
from moekit.engines.vllm.weights import Weights


def tensors_of(folder):
    return sorted(load_file(folder / "model.safetensors").items())


def addresses(model):
    return {name: p.data_ptr() for name, p in model.model.named_parameters() if p.numel()}


def reload(model, tensors):
    with model.loading():
        reload_weights(model.config, model.model, iter(tensors), None, True)


def through_one_buffer(tensors):
    """As trainers send them."""
    buffer = torch.empty(max(t.nbytes for _, t in tensors), dtype=torch.uint8, device=DEVICE)
    for name, tensor in tensors:
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss", "qwen2_moe"])
def test_a_reload_gives_a_fresh_model(family, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, fresh = Loaded(saved(family)), Loaded(saved(family, seed=1))
    before = addresses(model)
    assert compute_tensor_digests(model.model) != compute_tensor_digests(fresh.model)
    # What a sleep at level 2 leaves.
    for parameter in model.model.parameters():
        parameter.data.fill_(3)
    reload(model, tensors_of(saved(family, seed=1)))
    assert torch.equal(model(X), fresh(X))
    assert compute_tensor_digests(model.model) == compute_tensor_digests(fresh.model)
    assert addresses(model) == before


@pytest.mark.parametrize("layout", [None, "gptq", "awq", "fp8_static", "modelopt_nvfp4"])
def test_an_update_of_dummy_weights_in_pieces(layout, tmp_path):
    folder = quantize(saved("qwen3_moe"), tmp_path, layout)[0] if layout else saved("qwen3_moe")
    model = Loaded(folder, load_format="dummy")
    with model.loading():
        for piece in through_one_buffer([t for t in tensors_of(folder) if ".mlp." in t[0]]):
            model.model.load_weights([piece])
    finish_all()
    assert torch.equal(model(X), Loaded(folder)(X))


def test_a_refused_update_changes_no_expert():
    model = Loaded(saved("qwen3_moe"))
    before = model(X)
    expert = [t for t in tensors_of(saved("qwen3_moe", seed=1)) if ".1.mlp.experts.2." in t[0]]
    with model.loading():
        model.model.load_weights(expert[:2])
        with pytest.raises(OSError, match="up_proj of expert 2 of model.layers.1.* is missing"):
            finish_all()
        with pytest.raises(OSError, match="experts.2.up_proj.weight has shape"):
            model.model.load_weights([*expert[:2], (expert[2][0], expert[2][1][1:])])
        finish_all()
        assert torch.equal(model(X), before)
        model.model.load_weights(expert)
    assert not torch.equal(model(X), before)


def test_a_layer_is_packed_before_the_next_arrives(monkeypatch):
    seen, held = [], []
    usual = Weights.receive

    def receive(self, *args):
        usual(self, *args)
        seen.extend({self} - set(seen))
        held.append(sum(bool(weights.routed.modules) for weights in seen))

    monkeypatch.setattr(Weights, "receive", receive)
    Loaded(saved("qwen3_moe"))
    assert len(seen) == 2 and max(held) == 1
    assert not any(weights.routed.modules for weights in seen)


def test_packed_experts_are_not_saved():
    with pytest.raises(RuntimeError, match="not a storage format"):
        Loaded(saved("qwen3_moe")).model.state_dict()


def with_eplb(folder, rank):
    config = configure(folder, enable_expert_parallel=True)
    config.parallel_config.enable_eplb = True
    config.parallel_config.eplb_config.num_redundant_experts = 2
    return Loaded(folder, (rank, 2), config)


def test_eplb_moves_experts_between_ranks(tmp_path):
    folder, twin = quantize(saved("qwen3_moe"), tmp_path, "ct_w4a16_zeros")
    ranks = [with_eplb(folder, rank) for rank in range(2)]
    assert ranks[0].method.path == "take ids, since EPLB maps the ids"
    gate = ranks[0].block.gate.weight
    weights, logical = (X.to(DEVICE).float() @ gate.float().T).softmax(-1).topk(3)
    weights /= weights.sum(-1, keepdim=True)

    def output(physical_to_logical):
        last = {e: slot for slot, e in enumerate(physical_to_logical)}
        ids = torch.tensor([last[e] for e in range(8)], device=DEVICE)[logical]
        hosts = [rank.runners[-1].routed_experts for rank in ranks]
        return sum(host.forward_modular(X.to(DEVICE), weights, ids).float().cpu() for host in hosts)

    old, new = [*range(8), 0, 1], [7, 3, 3, 0, 5, 1, 2, 4, 6, 7]
    assert is_close(output(old), expected(twin, X))
    views = [rank.runners[-1].get_expert_weights()[0] for rank in ranks]
    moved = torch.cat(views)[[old.index(e) for e in new]]
    for view, rows in zip(views, moved.chunk(2)):
        view.copy_(rows)
    assert is_close(output(new), expected(twin, X))
