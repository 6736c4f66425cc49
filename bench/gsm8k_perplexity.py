"""Perplexity on GSM8K's worked answers in transformers: the stock path, then moekit.

The server gives no log-probabilities, so this loads the model itself.
"""

import argparse
import json
import math
from pathlib import Path

import torch
import transformers

from moekit.transformers import MoekitConfig


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="a folder with test.jsonl")
    parser.add_argument("--limit", type=int, default=200, help="questions")
    parser.add_argument("--quantization", action="append", default=[], help="adds a moekit run")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with (args.data / "test.jsonl").open() as lines:
        rows = [json.loads(line) for line in lines][: args.limit]
    texts = [f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows]
    paths = {"stock": None, "moekit": MoekitConfig()}
    paths |= {f"moekit-{name}": MoekitConfig(quantization=name) for name in args.quantization}

    stock = None
    for path, config in paths.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, quantization_config=config, device_map="auto"
        )
        loss, guesses = 0.0, []
        for text in texts:
            tokens = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
            logits = model(tokens, use_cache=False).logits[0, :-1].float()
            loss += float(torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="sum"))
            guesses.append(logits.argmax(-1))
        del model
        best = torch.cat(guesses)
        stock = best if stock is None else stock
        print(
            f"{path}: perplexity {math.exp(loss / len(best)):.4f} over {len(best)} tokens; "
            f"{(best == stock).float().mean():.2%} of likeliest tokens are the stock path's",
            flush=True,
        )


if __name__ == "__main__":
    main()
