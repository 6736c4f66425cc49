"""Each family's block against transformers' own, on a tiny random model that transformers saves.

Run with `make test-checkpoints`.
"""

import pytest
import torch
import transformers

import moekit

HIDDEN, WIDTH, EXPERTS, TOKENS, LAYER = 64, 32, 8, 40, 1

SMALL = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH, "num_experts_per_tok": 3}
NARROW = {"moe_intermediate_size": WIDTH, "intermediate_size": 48, "num_experts_per_tok": 3}
QWEN = dict(NARROW, num_experts=EXPERTS)
QWEN_SHARED = dict(QWEN, shared_expert_intermediate_size=80)
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
ROUTED = dict(NARROW, n_routed_experts=EXPERTS, routed_scaling_factor=1.75)
GROUPED = dict(ROUTED, n_group=4, topk_group=2)
V3 = dict(GROUPED, first_k_dense_replace=1, n_shared_experts=2)
NEMOTRON = dict(GROUPED, layers_block_type=["mlp", "moe"], moe_shared_expert_intermediate_size=80)
V4 = dict(ROUTED, intermediate_size=WIDTH, swiglu_limit=0.5, o_groups=2)

CASES = {
    "mixtral": LOCAL,
    "mixtral:gelu": dict(LOCAL, hidden_act="gelu"),
    "phimoe": dict(LOCAL, num_experts_per_tok=2, router_jitter_noise=0.2),
    "olmoe": {"num_experts": EXPERTS, "intermediate_size": WIDTH, "num_experts_per_tok": 3},
    "qwen2_moe": QWEN_SHARED,
    "qwen3_moe": dict(QWEN, norm_topk_prob=True, decoder_sparse_step=2),
    "qwen3_next": dict(QWEN_SHARED, **HYBRID),
    "qwen3_5_moe_text": dict(QWEN_SHARED, **HYBRID),
    "qwen3_vl_moe_text": QWEN,
    "qwen3_vl_moe_text:square": dict(QWEN, moe_intermediate_size=HIDDEN),
    "deepseek_v2": dict(V3, topk_method="group_limited_greedy"),
    "deepseek_v2:greedy": V3,
    "deepseek_v3": V3,
    "deepseek_v3:plain": dict(V3, norm_topk_prob=False),
    "deepseek_v32": V3,
    "deepseek_v4": dict(V4, num_hash_layers=1),
    "deepseek_v4:hashed": dict(V4, num_hash_layers=2),
    "glm4_moe": V3,
    "glm4_moe_lite": V3,
    "glm4v_moe_text": V3,
    "glm_moe_dsa": V3,
    "mimo_v2_flash": dict(GROUPED, num_key_value_heads=1),
    "mistral4": V3,
    "kimi_linear": dict(NARROW, num_local_experts=EXPERTS, first_k_dense_replace=1, **HYBRID),
    "nemotron_h": NEMOTRON,
    "nemotron_h:latent": dict(NEMOTRON, moe_latent_size=48),
    "minimax_m2": LOCAL,
    "llama4_text": dict(LOCAL, num_experts_per_tok=1, interleave_moe_layer_step=2),
    "gpt_oss": LOCAL,
    "granitemoe": LOCAL,
    "granitemoeshared": dict(LOCAL, shared_intermediate_size=80),
    "granitemoehybrid": dict(LOCAL, shared_intermediate_size=80, layer_types=["attention"] * 2),
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_k": 3, "moe_intermediate_size": WIDTH},
    "hunyuan_v1_moe": {
        "num_experts": EXPERTS,
        "moe_topk": [2, 3],
        "intermediate_size": WIDTH,
        "head_dim": 32,
    },
    "gemma4_text": dict(
        QWEN, enable_moe_block=True, top_k_experts=3, hidden_size_per_layer_input=0
    ),
}


def run_moekit(folder, hidden, logits=None, ids=None, weights=None):
    block, hidden = moekit.MoE.from_checkpoint(folder, LAYER), hidden.bfloat16()
    if ids is None:
        return block(hidden, logits).float()
    return moekit.fused_experts(hidden, block, weights, ids).float()


def make_model(case):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.split(":")[0], **{**SMALL, **CASES[case]})
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model = (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(
        config, experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():
            tensor.normal_(1.0 if "scale" in name else 0.0, 0.15)
    return model.bfloat16().eval()


def expectation(case, layer, x):
    """What the block gives, and the routing that moekit needs for the same."""
    if case == "gemma4_text":
        router = layer.router
        residual = torch.randn_like(x)
        _, weights, ids = router(residual)
        logits = router.proj(router.norm(residual) * router.scale * router.scalar_root_size)
        return layer.experts(x, ids, weights), {"logits": logits}
    if case.endswith(":hashed"):
        tokens = torch.arange(TOKENS) % SMALL["vocab_size"]
        _, weights, ids = layer.mlp.gate(x, tokens)
        return layer.mlp(x[None], tokens), {"ids": ids, "weights": weights}
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    output = next(getattr(layer, name) for name in names if hasattr(layer, name))(x[None])
    output = output[0] if isinstance(output, tuple) else output
    if getattr(layer, "shared_mlp", None):
        output = output + layer.shared_mlp(x)
    return output, {}


@pytest.mark.parametrize("case", CASES)
def test_block_matches_transformers(tmp_path, case):
    with torch.no_grad():
        model = make_model(case)
        model.save_pretrained(tmp_path / "published", max_shard_size="100KB")
        model.save_pretrained(tmp_path / "fused", save_original_format=False)
        layer = getattr(model, "model", model).layers[LAYER].float()
        x = torch.randn(TOKENS, HIDDEN).bfloat16().float()
        expected, routing = expectation(case, layer, x)
    expected = expected.reshape(TOKENS, -1)
    for form in ("published", "fused"):
        output = run_moekit(tmp_path / form, x, **routing)
        errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 0.02, form
