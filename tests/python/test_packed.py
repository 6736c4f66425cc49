"""A packed model does what it is asked or refuses it whole, and other models are left alone."""

import concurrent.futures
import copy
import gc
import io
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import transformers
from models import SMALL, TOKENS, blocks_of, build, calls, distance, load, logits
from safetensors.torch import load_file, save
from torch.nn import Parameter
from torch.nn.utils import parametrize

from moekit.engines.transformers import packing
from moekit.transformers import MoekitConfig, pack


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    build("qwen3_moe").save_pretrained(folder)
    return folder


@pytest.fixture(params=["loaded", "packed", "lazily", "copied"])
def model(request, qwen):
    """Each way to a packed model."""
    if request.param in ("loaded", "copied"):
        return load(qwen) if request.param == "loaded" else copy.deepcopy(load(qwen))
    made = build("qwen3_moe", implementation="moekit" if request.param == "lazily" else "eager")
    if request.param == "packed":
        pack(made)
    with torch.inference_mode():
        made(TOKENS)
    return made


def experts_of(model, layer=1):
    return model.model.layers[layer].mlp.experts


def test_experts_cannot_be_edited_or_read(model):
    expected, experts = logits(model), experts_of(model)
    down, new = experts.down_proj, torch.zeros(8, 128, 64, dtype=torch.bfloat16)
    for attempt in [
        lambda: down.data.mul_(0),
        lambda: setattr(down, "data", new),
        lambda: setattr(experts, "down_proj", Parameter(new)),
        lambda: setattr(experts, "down_proj", None),
        lambda: delattr(experts, "down_proj"),
        lambda: experts.register_parameter("down_proj_bias", Parameter(new[..., 0])),
        lambda: down.copy_(new),
        lambda: down.__setitem__(3, 0),
        lambda: [expert.zero_() for expert in down],
        lambda: torch.nn.init.zeros_(down),
        lambda: torch._foreach_mul_([down], 0),
        lambda: torch.mul(new, 0, out=down),
        lambda: new.copy_(down),
        lambda: down.norm(),
        lambda: down.mT,
        lambda: down.type(torch.float32),
        lambda: down.set_(new),
        lambda: Parameter(down),
        lambda: parametrize.register_parametrization(experts, "down_proj", torch.nn.ReLU()),
        lambda: torch.func.functional_call(
            model, {"model.layers.1.mlp.experts.down_proj": new}, (TOKENS,)
        ),
        lambda: setattr(experts, "act_fn", torch.nn.ReLU()),
        lambda: setattr(experts, "num_experts", 4),
    ]:
        with torch.no_grad(), pytest.raises(RuntimeError, match="packed for moekit"):
            attempt()
    assert torch.equal(logits(model), expected)


def test_a_packed_model_still_describes_itself(model):
    stock = build("qwen3_moe")
    shapes = [{n: (p.shape, p.dtype) for n, p in m.named_parameters()} for m in (model, stock)]
    assert shapes[0] == shapes[1] and model.num_parameters() == stock.num_parameters()
    assert 1 <= model.get_memory_footprint() / stock.get_memory_footprint() < 1.05
    assert "packed for moekit" in repr(experts_of(model).down_proj)
    model.train().requires_grad_(False).zero_grad()
    model.resize_token_embeddings(136, mean_resizing=False)
    assert distance(logits(model.eval())[:, :128], logits(stock), share=0.5) < 0.03


def test_saving_is_refused(model, tmp_path):
    parameters = dict(model.named_parameters())
    for attempt in [
        lambda: model.save_pretrained(tmp_path / "saved"),
        lambda: model.model.save_pretrained(tmp_path / "saved"),
        model.state_dict,
        lambda: model.state_dict(keep_vars=True),
        lambda: torch.save(model, io.BytesIO()),
        lambda: torch.save(parameters, io.BytesIO()),
        lambda: save(parameters),
        lambda: {name: p.detach().cpu() for name, p in parameters.items()},
    ]:
        with pytest.raises(RuntimeError, match="cannot be saved"):
            attempt()
    assert not (tmp_path / "saved").exists()


def test_saving_is_right_before_packing(qwen, tmp_path):
    model, whole = build("qwen3_moe", implementation="moekit"), io.BytesIO()
    model.save_pretrained(tmp_path)
    saved, stock = (load_file(folder / "model.safetensors") for folder in (tmp_path, qwen))
    torch.testing.assert_close(saved, stock, rtol=0, atol=0)
    torch.save(model, whole)
    again = torch.load(io.BytesIO(whole.getvalue()), weights_only=False).float()
    assert model.dtype == torch.bfloat16 and distance(logits(again), logits(model), 0.5) < 0.03


def test_a_refused_change_changes_nothing(model):
    expected, other = logits(model), build("qwen3_moe", initializer_range=0.02)
    for part in ("", "model", "model.layers.1", "model.layers.1.mlp", "model.layers.1.mlp.experts"):
        ours, state = model.get_submodule(part), other.get_submodule(part).state_dict()
        for flags in ({}, {"strict": False}, {"assign": True}):
            with pytest.raises(RuntimeError, match="cannot be saved or replaced"):
                ours.load_state_dict(state, **flags)
        for change in (lambda m=ours: m.to(torch.float16), lambda m=ours: m.to("meta")):
            with pytest.raises(RuntimeError, match="cannot become"):
                change()
    for choice in ("eager", {"": "eager"}):
        with pytest.raises(RuntimeError, match="packed for moekit"):
            model.set_experts_implementation(choice)
    assert torch.equal(logits(model.cpu()), expected)
    model.load_state_dict({"lm_head.weight": 2 * model.lm_head.weight}, strict=False)
    assert torch.equal(logits(model), 2 * expected)


def test_a_models_memory_goes_with_it(qwen):
    gc.disable()
    try:
        model = build("qwen3_moe", implementation="moekit")
        old = weakref.ref(experts_of(model).down_proj)
        pack(model)
        packed = weakref.ref(blocks_of(model)[0])
        assert old() is None
        del model
        assert packed() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("trained", ["", "experts|lm_head", "1.mlp.experts|lm_head|embed"])
def test_training_the_experts_is_refused(model, trained):
    for name, parameter in model.named_parameters():
        if not any(part in name for part in trained.split("|")):
            parameter.requires_grad = False
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model(TOKENS, labels=TOKENS).loss.backward()


def test_asking_for_the_experts_gradients_alone_is_refused(model):
    loss, wanted = model(TOKENS, labels=TOKENS).loss, [experts_of(model).down_proj]
    with pytest.raises(RuntimeError, match="packed for moekit"):
        loss.backward(inputs=wanted)
    with pytest.raises(RuntimeError, match="packed for moekit"):
        torch.autograd.grad(loss, wanted, allow_unused=True)


def test_the_head_alone_can_be_trained(model):
    model.requires_grad_(False).lm_head.requires_grad_(True)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.lm_head.weight.grad.any()


def test_a_call_that_would_train_the_experts_does_not_pack_them():
    model = build("qwen3_moe", implementation="moekit").requires_grad_(False)
    experts_of(model, 0).requires_grad_(True)
    with pytest.raises(NotImplementedError, match="require gradients"):
        model(TOKENS)
    assert not blocks_of(model)


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"backend": "hopper"}, 0.0, "hopper was asked for"),
        ({"backend": "reference"}, 0.1, "never narrows"),
        ({"quantization": "fp8"}, float("nan"), r"layers\.1.* is not finite"),
    ],
)
def test_a_refused_pack_changes_nothing(options, value, message):
    model = build("qwen3_moe").float()
    experts_of(model).down_proj.data[7, 0, 0] = value
    expected = logits(model)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        pack(model, MoekitConfig(**options))
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=0, equal_nan=True)
    assert not blocks_of(model)


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("resume", [logits, pack])
def test_an_interrupted_pack_keeps_its_options(failure, resume, monkeypatch):
    model, whole, usual = build("qwen3_moe"), build("qwen3_moe"), packing.pack_tensors

    def fail_on_the_second(host, *rest):
        if host is experts_of(model):
            raise failure
        return usual(host, *rest)

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(packing, "pack_tensors", fail_on_the_second)
        pack(model, MoekitConfig(quantization="fp8"))
    with pytest.raises(RuntimeError, match="already packed"):
        pack(model, MoekitConfig(quantization="int4"))
    resume(model)
    pack(whole, MoekitConfig(quantization="fp8"))
    assert torch.equal(logits(model), logits(whole))


def test_threads_may_make_the_first_call_together(device):
    expected = logits(build("qwen3_moe", implementation="moekit").to(device))
    start = threading.Barrier(3)

    def call(model):
        start.wait(60)
        return logits(model)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            model = build("qwen3_moe", implementation="moekit").to(device)
            assert all(torch.equal(given, expected) for given in pool.map(call, [model] * 3))


def adapt(model, **targets):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.down_proj"]}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_other_models_are_left_alone(family, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    auto = transformers.AutoModelForCausalLM
    dense = transformers.LlamaConfig(**SMALL, intermediate_size=8)
    (auto.from_config(dense) if family == "llama" else build(family)).float().save_pretrained(base)
    adapted = adapt(auto.from_pretrained(base), **ATTENTION)
    adapted.save_pretrained(adapter)
    model = auto.from_pretrained(base)
    plain = logits(model)
    model.set_experts_implementation("eager")
    model.double().float().load_state_dict(load(base, None).state_dict())
    model.save_pretrained(tmp_path / "again")
    model.load_adapter(adapter)
    for given in (model, auto.from_pretrained(adapter)):
        assert distance(logits(given), logits(adapted)) < 1e-4 < distance(logits(given), plain)
    assert not hasattr(model, "hf_quantizer")
    for module in model.modules():
        assert not any("moekit" in type(value).__module__ for value in vars(module).values())
        assert not module._load_state_dict_pre_hooks


@pytest.mark.slow
def test_importing_wraps_only_four_functions():
    code = """if True:
    import torch
    from transformers import modeling_utils as m
    owners = m, m.PreTrainedModel, torch.nn.Module
    before = [dict(vars(owner)) for owner in owners]
    import moekit.transformers
    for owner, old in zip(owners, before):
        print(*sorted(name for name, value in vars(owner).items() if old.get(name, 0) is not value))
    """
    changed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert changed == "get_hf_quantizer _load_pretrained_model post_init".split() + [
        "set_experts_implementation"
    ]


def test_an_adapter_outside_the_experts_is_loaded_before_packing(qwen, tmp_path):
    adapted = adapt(load(qwen, "eager"), **ATTENTION)
    adapted.save_pretrained(tmp_path)
    model = load(qwen, "eager")
    model.load_adapter(tmp_path)
    pack(model)
    assert distance(logits(model), logits(adapted), share=0.5) < 0.03 and calls(model) == [1, 1]
    packed = load(qwen)
    with pytest.raises(RuntimeError, match=r"load_adapter.*pack\(model\)"):
        packed.load_adapter(tmp_path)
    assert not any("lora" in name for name, _ in packed.named_modules())


def test_an_adapter_on_the_experts_is_refused_until_it_is_merged(qwen, tmp_path):
    adapted = adapt(load(qwen, "eager"), **EXPERTS)
    expected = logits(adapted)
    adapted.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="has an adapter"):
        pack(adapted.get_base_model())
    with pytest.raises(NotImplementedError, match="has an adapter"):
        logits(adapt(build("qwen3_moe", implementation="moekit"), **EXPERTS))
    with pytest.raises(RuntimeError, match="packed for moekit"):
        logits(adapt(load(qwen), **EXPERTS))
    with pytest.raises(RuntimeError, match="packed for moekit"):
        type(adapted).from_pretrained(load(qwen), tmp_path)
    merged = adapted.merge_and_unload()
    pack(merged)
    assert distance(logits(merged), expected, share=0.5) < 0.03 and calls(merged) == [1, 1]
