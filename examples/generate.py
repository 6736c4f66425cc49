"""Generates text with moekit's experts: python examples/generate.py [MODEL]."""

import sys

import transformers

import moekit.transformers

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(
    name, experts_implementation="moekit", device_map="auto"
)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
print("moekit ran", sum(m.calls for m in model.modules() if isinstance(m, moekit.MoE)), "times")
