"""A tiny config for each of transformers' MoE families, and the families that it has."""

import dataclasses
import re
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 64, 32, 16, 3, 4

# A family takes those of these keys that its config class declares.
SIZES = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "intermediate_size": 48,
    "moe_intermediate_size": WIDTH,
    "expert_ffn_hidden_size": WIDTH,
    **dict.fromkeys(
        ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"], EXPERTS
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], TOP_K),
    "shared_expert_intermediate_size": 80,
    "shared_experts_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 80,
    "shared_intermediate_size": 80,
    "share_expert_dim": 80,
}

# The same for a second config of each family, which leaves no option at its default.
OPTIONS = {
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(
        [
            "routed_scaling_factor",
            "route_scale",
            "router_scaling_factor",
            "moe_router_scaling_factor",
            "moe_routed_scaling_factor",
        ],
        1.75,
    ),
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "swiglu_limit": 0.5,
    "swiglu_alpha": 1.25,
    "mlp_gate_softcap": 0.75,
    "mlp_up_softcap": 1.5,
    **dict.fromkeys(["swiglu_limits", "expert_swiglu_limit_list"], (0, 0, 0.5, 0.75)),
    **dict.fromkeys(["swiglu_limits_shared", "share_expert_swiglu_limit_list"], (0, 0.5, 0, 0.25)),
    "mlp_layer_types": ("dense", "sparse", "sparse", "sparse"),
    "first_k_dense_replace": 2,
    "num_dense_layers": 3,
    "mlp_only_layers": (2,),
    "interleave_moe_layer_step": 2,
    "moe_layer_interval": 2,
    "expert_layer_period": 3,
    "expert_layer_offset": 0,
    "expert_selection_fn": "sigmoid",
    "use_expert_bias": False,
    "moe_latent_size": 48,
}

# Where those do not fit a family, or it has more.
OWN_OPTIONS = {
    "dbrx": {
        "ffn_config": {
            "ffn_hidden_size": WIDTH,
            "moe_num_experts": EXPERTS,
            "moe_top_k": TOP_K,
            "moe_normalize_expert_weights": None,
        }
    },
    "deepseek_v2": {"norm_topk_prob": False},
    "deepseek_v4": {
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
    },
    "hunyuan_v1_moe": {"moe_topk": [1, 2, 4, 3]},
    "mixtral": {"hidden_act": "gelu"},
    "nemotron_h": {"n_shared_experts": 1},
    "phimoe": {"router_jitter_noise": 0.2},
    "qwen3_moe": {"decoder_sparse_step": 2},
    # A square matrix does not show which way it is stored.
    "qwen3_vl_moe": {"moe_intermediate_size": HIDDEN},
    "aria": {"intermediate_size": HIDDEN // 2},
}

HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}

# By the model_type of a published config: what its language model needs besides SIZES.
FAMILIES = {
    "afmoe": {},
    "aria": {},
    "axk2": {},
    "bailing_hybrid": {},
    "beam": {},
    "cohere2_moe": {"num_shared_experts": 1},
    "dbrx": {
        "d_model": HIDDEN,
        "n_layers": LAYERS,
        "n_heads": 2,
        "attn_config": {"rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "deepseek_v4": {"o_groups": 2},
    "diffusion_gemma": {},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {},
    "ernie4_5_moe": {},
    "exaone_moe": {},
    "flex_olmo": {},
    "flint": {},
    "gemma4": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm4v_moe": {},
    "glm5_next": {},
    "glm_moe_dsa": {},
    "gpt_oss": {},
    "granitemoe": {},
    "granitemoe_swa": {},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS},
    "granitemoeshared": {},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v3": {},
    "hy_v4": {},
    "hy_v4_vl": {},
    "inkling2": {},
    "inkling2_loop": {},
    "jamba": {"use_mamba_kernels": False},
    "kimi_linear": HYBRID,
    "kolibri1": {},
    "kolibri1_1": {"index_num_heads": 1},
    "laguna": {},
    "lara_mini": {},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {},
    "longcat_flash": {"num_layers": LAYERS, "zero_expert_num": 8},
    "mellum": {},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minicpm5_moe": {},
    "minimax": {},
    "minimax_m2": {},
    "minimax_m3_vl": {},
    "mistral4": {},
    "mistral_large4": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["mlp", "moe", "attention", "moe"]},
    "olmoe": {},
    "openai_privacy_filter": {},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen2_moe": {},
    "qwen3_5_moe": HYBRID,
    "qwen3_moe": {},
    "qwen3_next": HYBRID,
    "qwen3_omni_moe": {},
    "qwen3_vl_moe": {},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
    "qwen4_moe": {},
    "solar_open": {},
    "step3p7": {},
    "unlimited_ocr": {},
}

# What a wrapper's other models need to fit the language model.
WRAPPERS = {
    "dots3_note": {key: {"adapter_out_dim": HIDDEN} for key in ("vision_config", "audio_config")},
    "inkling2": {"vision_config": {"text_hidden_size": HIDDEN}},
    "inkling2_loop": {"vision_config": {"text_hidden_size": HIDDEN}},
    "qwen3_omni_moe": {"enable_audio_output": False},
}


def installed():
    """The model types of each of transformers' model folders that has a class of experts."""
    experts = re.compile(r"^class \w*(Experts|MoE|SparseMLP)\((nn\.Module|nn\.ModuleDict)", re.M)
    models = Path(transformers.__file__).parent / "models"
    folders = {
        p.parent.name for p in models.glob("*/modeling_*.py") if experts.search(p.read_text())
    }
    types = {folder: [] for folder in sorted(folders)}
    for model_type in CONFIG_MAPPING_NAMES:
        types.get(model_type_to_module_name(model_type), []).append(model_type)
    return types


def path_to_text(config_class):
    """The keys that lead to the language model's config, and that config's class."""
    for key in ("thinker_config", "text_config"):
        if key in config_class.sub_configs:
            path, text_class = path_to_text(config_class.sub_configs[key])
            return [key, *path], text_class
    return [], config_class


def declared(family, keys):
    """The defaults of those of `keys` that the family's language model has."""
    _, text_class = path_to_text(transformers.CONFIG_MAPPING[family])
    return {f.name: f.default for f in dataclasses.fields(text_class) if f.name in keys}


def sizes_of(family):
    return {key: SIZES[key] for key in declared(family, SIZES)} | FAMILIES[family]


def options_of(family):
    options = {key: OPTIONS[key] for key in declared(family, OPTIONS)}
    options = {key: list(v) if isinstance(v, tuple) else v for key, v in options.items()}
    options |= {key: not v for key, v in declared(family, ["norm_topk_prob"]).items()}
    return options | OWN_OPTIONS.get(family, {})


def nested(family, text):
    """The family's whole config, as JSON, around that of its language model."""
    path, _ = path_to_text(transformers.CONFIG_MAPPING[family])
    for key in reversed(path):
        text = {key: text}
    return {"model_type": family, **WRAPPERS.get(family, {}), **text}
