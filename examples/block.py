"""Runs one MoE block: python examples/block.py [MODEL]. Without MODEL, the weights are random."""

import sys
from pathlib import Path

import torch

import moekit

device = "cuda" if torch.cuda.is_available() else "cpu"
model = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("qwen3-30b-a3b")
block = moekit.MoE.from_checkpoint(
    model, device=device, dtype=torch.bfloat16, dummy=len(sys.argv) == 1
)
print(block)
for verdict in moekit.explain(block):
    print(f"{'*' if verdict.selected else ' '} {verdict.name}: {verdict.reason}")

hidden_states = torch.randn(4, block.hidden_size, device=device, dtype=torch.bfloat16)
topk_weights, topk_ids = block.route(hidden_states)
print("experts:", topk_ids.tolist())
print("the whole block:", block(hidden_states)[0, :4].tolist())
output = moekit.fused_experts(hidden_states, block, topk_weights, topk_ids)
print("from ids:       ", output[0, :4].tolist())
