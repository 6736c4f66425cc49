"""Times a whole Qwen3-30B-A3B with random weights in transformers: its own experts, then moekit's.

Needs a GPU with 66 GB. With --tiny, the same steps run on a small model, on any device.
Exits with 1 if the outputs disagree.
"""

import argparse
import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch_timing import device_name, median_seconds, relative_error, replayable, wait

import moekit.transformers
from moekit._abi import lib

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
TINY = {
    **QWEN3_30B_A3B,
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "initializer_range": 0.08,
}
LOGITS_LIMIT, LAYER_LIMIT = 0.1, 0.015


def build(sizes: dict[str, Any], device: torch.device) -> Any:
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3MoeConfig(**sizes), dtype=torch.bfloat16
        )
    # In a deep random model, attention makes all tokens alike, and so they pick the same experts.
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.1)
    return model.eval()


class Decoder:
    """Greedy decoding of one sequence with a static cache. On a GPU, each step is one graph."""

    def __init__(self, model: Any, prompt: Tensor, steps: int) -> None:
        self.model, self.prompt = model, prompt
        self.slots = torch.arange(prompt.shape[1] + steps, device=prompt.device)
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=len(self.slots))
        self.token, self.position = torch.zeros_like(prompt[:, :1]), torch.zeros_like(prompt[:, :1])
        self.logits = torch.zeros(model.config.vocab_size, device=prompt.device)
        self.restart()
        self.step = replayable(self.eager_step, prompt.device)

    def eager_step(self) -> None:
        self._advance(self.token, self.position)

    def logits_after(self, tokens: Tensor, step: Callable[[], object]) -> Tensor:
        """Feeds these tokens instead of its own choices, so that runs can be compared."""
        self.restart()
        logits = []
        for token in tokens:
            self.token.copy_(token)
            step()
            logits.append(self.logits.clone())
        return torch.stack(logits)

    def restart(self) -> None:
        self.cache.reset()
        self._advance(self.prompt, self.slots[None, : self.prompt.shape[1]])

    def _advance(self, tokens: Tensor, positions: Tensor) -> None:
        logits = self.model(
            tokens,
            position_ids=positions,
            attention_mask=self.slots <= positions[:, None, :, None],
            past_key_values=self.cache,
            logits_to_keep=1,
        ).logits
        self.logits.copy_(logits[0, -1])
        self.token.copy_(logits.argmax(-1))
        self.position.copy_(positions[:, -1:] + 1)


class Routes:
    """Records the routers' choices the first time that it is used, and replays them afterwards.

    In a deep random model, any rounding sends some tokens to other experts, which would swamp a
    comparison of logits.
    """

    def __init__(self) -> None:
        self.recorded: list[Any] = []

    @contextlib.contextmanager
    def pinned(self, model: Any) -> Iterator[None]:
        earlier = iter(list(self.recorded))

        def choose(_router: Any, _inputs: Any, output: Any) -> Any:
            self.recorded.append(next(earlier, output))
            return self.recorded[-1]

        self.recorded.clear()
        with contextlib.ExitStack() as hooks:
            for layer in model.model.layers:
                hooks.enter_context(layer.mlp.gate.register_forward_hook(choose))
            yield


@dataclasses.dataclass
class Result:
    tokens_per_second: float
    prefill_seconds: list[float]
    prefill_logits: Tensor
    decode_logits: Tensor
    graph_error: float  # of the timed graph, against the same steps without it


def decode_speed(decoder: Decoder, steps: int) -> float:
    decoder.restart()
    batch, device = steps // 4, decoder.token.device
    return batch / median_seconds(lambda: [decoder.step() for _ in range(batch)], device, 3)


def measure(
    model: Any, text: Tensor, prompt: int, steps: int, prefills: list[int], routes: Routes
) -> Result:
    decoder, fed = Decoder(model, text[:, :prompt], steps), text[0, prompt : prompt + 8]
    graph_error = relative_error(
        decoder.logits_after(fed, decoder.step), decoder.logits_after(fed, decoder.eager_step)
    )
    speed = decode_speed(decoder, steps)

    def prefill(tokens: int) -> Callable[[], Any]:
        return lambda: model(text[:, :tokens], logits_to_keep=1)

    times = [median_seconds(prefill(tokens), text.device, 5) for tokens in prefills]
    with routes.pinned(model):
        prefill_logits = model(text[:, :prompt]).logits[0]
        decode_logits = decoder.logits_after(fed, decoder.eager_step)
    return Result(speed, times, prefill_logits, decode_logits, graph_error)


def record_call(model: Any, experts: Any, text: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    seen = []
    with experts.register_forward_hook(lambda _, inputs, output: seen.append((inputs, output))):
        model(text, logits_to_keep=1)
    return seen[0]


def host_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """Few enough calls in a row that the launch queue never fills."""
    times = []
    for _ in range(25):
        wait(device)
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append((time.perf_counter() - start) * 1e4)
    return statistics.median(times)


def report_overhead(block: moekit.MoE, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
    (packed,) = block.buffers()
    with mock.patch.object(lib, "moe_forward", wraps=lib.moe_forward) as spy:
        output = moekit.fused_experts(hidden, block, weights, ids)
    arguments = spy.call_args.args
    bare, function, op = (
        host_microseconds(call, output.device)
        for call in (
            lambda: lib.moe_forward(*arguments),
            lambda: moekit.fused_experts(hidden, block, weights, ids),
            lambda: torch.ops.moekit.forward(packed, hidden, None, ids, weights),
        )
    )
    print(
        f"host time for one token, without a graph: moe_forward {bare:.1f} us; fused_experts adds "
        f"{function - bare:.1f} us, and torch.ops.moekit.forward adds {op - bare:.1f} us"
    )


def compare(ours: Result, stock: Result, prefills: list[int]) -> None:
    print(
        f"decode, moekit: {ours.tokens_per_second:.1f} tokens/s, "
        f"{ours.tokens_per_second / stock.tokens_per_second:.2f} x grouped_mm"
    )
    for tokens, new, old in zip(prefills, ours.prefill_seconds, stock.prefill_seconds, strict=True):
        print(
            f"prefill of {tokens} tokens, no graph: grouped_mm {old * 1e3:.1f} ms, "
            f"moekit {new * 1e3:.1f} ms, {old / new:.2f} x as fast"
        )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--moe-backend", default="auto")
    args = parser.parse_args()
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    elif not args.tiny:
        parser.error("the full model needs a GPU; use --tiny")
    prompt, steps, prefills = (16, 16, [32, 128]) if args.tiny else (128, 128, [512, 4096])
    print(
        f"{device_name(device)}; torch {torch.__version__}; transformers {transformers.__version__}"
    )

    torch.manual_seed(0)
    model = build(TINY if args.tiny else QWEN3_30B_A3B, device)
    text = torch.randint(model.config.vocab_size, (1, max(prefills)), device=device)
    model.set_experts_implementation("grouped_mm")
    routes = Routes()
    stock = measure(model, text, prompt, steps, prefills, routes)
    print(f"decode, grouped_mm: {stock.tokens_per_second:.1f} tokens/s", flush=True)
    # generate() itself switches to this one for decoding on a GPU. It cannot hold a long prompt.
    model.set_experts_implementation("batched_mm")
    speed = decode_speed(Decoder(model, text[:, :1], prompt + steps - 1), steps)
    print(f"decode, batched_mm: {speed:.1f} tokens/s", flush=True)
    model.set_experts_implementation("grouped_mm")
    experts = model.model.layers[-1].mlp.experts
    inputs, expected = record_call(model, experts, text[:, : prefills[0]])

    moekit.transformers.pack(model, moekit.transformers.MoekitConfig(backend=args.moe_backend))
    ours = measure(model, text, prompt, steps, prefills, routes)
    compare(ours, stock, prefills)
    report_overhead(experts.moekit, *(tensor[:1] for tensor in inputs))
    if device.type == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")

    one_token = experts(*(tensor[:1] for tensor in inputs))
    errors = {
        "prefill logits": (relative_error(ours.prefill_logits, stock.prefill_logits), LOGITS_LIMIT),
        "decode logits": (relative_error(ours.decode_logits, stock.decode_logits), LOGITS_LIMIT),
        "the graph against eager steps": (ours.graph_error, LAYER_LIMIT),
        "last layer's experts": (relative_error(experts(*inputs), expected), LAYER_LIMIT),
        "the same for one token": (relative_error(one_token, expected[:1]), LAYER_LIMIT),
    }
    print(f"the last layer's {prefills[0]} tokens used {len(inputs[1].unique())} experts")
    for name, (error, limit) in errors.items():
        print(f"{name}: relative error {error:.4f} (limit {limit})")
    return 0 if all(error < limit for error, limit in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
