"""Each family's block against transformers' own, on a tiny random model that transformers saves.

Run with `make test-checkpoints`. MOEKIT_LIBRARY names another library than build/libmoekit.so.
"""

import ctypes
import os
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

HIDDEN, WIDTH, EXPERTS, TOKENS, LAYER = 64, 32, 8, 40, 1
FROM_HIDDEN, FROM_LOGITS, FROM_IDS = range(3)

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


class Call(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        ("tokens", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("hidden", "output", "logits", "ids", "weights")),
        ("routing_out", ctypes.c_void_p * 2),
        ("entry", ctypes.c_int),
        ("dtypes", ctypes.c_int * 3),
        ("workspace", ctypes.c_void_p),
        ("workspace_size", ctypes.c_size_t),
        ("context", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
    ]


@pytest.fixture(scope="module")
def library():
    built = Path(__file__).parents[1] / "build" / "libmoekit.so"
    loaded = ctypes.CDLL(os.environ.get("MOEKIT_LIBRARY", str(built)))
    loaded.moe_last_error.restype = ctypes.c_char_p
    loaded.moe_workspace_size.restype = ctypes.c_size_t
    return loaded


def run_moekit(library, folder, hidden, entry, **routing):
    def call(name, *arguments):
        assert getattr(library, name)(*arguments) == 0, library.moe_last_error().decode()

    # A size-tagged struct may be longer than the library's, so these need no field list.
    desc, device = ((ctypes.c_size_t * 128)(1024) for _ in range(2))
    checkpoint, layer, context = (ctypes.c_void_p() for _ in range(3))
    call("moe_checkpoint_open", os.fsencode(folder), ctypes.byref(checkpoint))
    call("moe_checkpoint_describe", checkpoint, ctypes.byref(ctypes.c_int32(LAYER)), desc)
    call("moe_device_query", b"cpu", device)
    call("moe_layer_create", desc, device, None, ctypes.c_size_t(0), ctypes.byref(layer))
    call("moe_layer_load", layer, checkpoint, LAYER, None)
    call("moe_context_create", device, ctypes.byref(context))
    size = library.moe_workspace_size(layer, ctypes.c_int64(TOKENS))
    arrays = dict(routing, hidden=hidden.bfloat16(), workspace=torch.empty(size, dtype=torch.uint8))
    arrays["output"] = torch.empty_like(arrays["hidden"])
    pointers = {name: array.data_ptr() for name, array in arrays.items()}
    request = Call(
        ctypes.sizeof(Call), TOKENS, entry=entry, workspace_size=size, context=context, **pointers
    )
    call("moe_forward", layer, ctypes.byref(request))
    library.moe_context_destroy(context)
    library.moe_layer_destroy(layer)
    library.moe_checkpoint_close(checkpoint)
    return arrays["output"].float()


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
    """What the block gives, and how to ask moekit for the same."""
    if case == "gemma4_text":
        router = layer.router
        residual = torch.randn_like(x)
        _, weights, ids = router(residual)
        logits = router.proj(router.norm(residual) * router.scale * router.scalar_root_size)
        return layer.experts(x, ids, weights), x, FROM_LOGITS, {"logits": logits}
    if case.endswith(":hashed"):
        tokens = torch.arange(TOKENS) % SMALL["vocab_size"]
        _, weights, ids = layer.mlp.gate(x, tokens)
        return layer.mlp(x[None], tokens), x, FROM_IDS, {"ids": ids.int(), "weights": weights}
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    output = next(getattr(layer, name) for name in names if hasattr(layer, name))(x[None])
    output = output[0] if isinstance(output, tuple) else output
    if getattr(layer, "shared_mlp", None):
        output = output + layer.shared_mlp(x)
    return output, x, FROM_HIDDEN, {}


@pytest.mark.parametrize("case", CASES)
def test_block_matches_transformers(library, tmp_path, case):
    with torch.no_grad():
        model = make_model(case)
        model.save_pretrained(tmp_path / "published", max_shard_size="100KB")
        model.save_pretrained(tmp_path / "fused", save_original_format=False)
        layer = getattr(model, "model", model).layers[LAYER].float()
        x = torch.randn(TOKENS, HIDDEN).bfloat16().float()
        expected, hidden, entry, routing = expectation(case, layer, x)
    expected = expected.reshape(TOKENS, -1)
    for form in ("published", "fused"):
        output = run_moekit(library, tmp_path / form, hidden, entry, **routing)
        errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 0.02, form
