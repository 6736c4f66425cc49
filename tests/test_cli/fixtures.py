"""What the command's tests share: a small checkpoint, its right outputs, and a way to run it."""

import json
import math
import random
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

MOEKIT, DEVICE = sys.argv[1:3]
H, WIDTH, E, K = 64, 96, 4, 2
CONFIG = {
    "model_type": "mixtral",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "hidden_size": H,
    "intermediate_size": WIDTH,
    "num_local_experts": E,
    "num_experts_per_tok": K,
}
BLOCK = "model.layers.0.block_sparse_moe."
CODES = {"F16": "e", "F32": "f", "I32": "i"}


def encode(dtype, values):
    if dtype == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return struct.pack(f"<{len(values)}{CODES[dtype]}", *values)


def decode(dtype, data):
    if dtype == "BF16":
        dtype, data = "F32", b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack("<" + CODES[dtype], data)]


def save(path, tensors):
    """`tensors` maps names to (dtype, shape, values)."""
    header, body = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        start, body = len(body), body + encode(dtype, values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def load(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header, body = json.loads(raw[8:start]), raw[start:]
    kernel = header.pop("__metadata__")["kernel"]
    assert start % 8 == 0 and max(t["data_offsets"][1] for t in header.values()) == len(body)
    return kernel, {
        name: (t["dtype"], t["shape"], decode(t["dtype"], body[slice(*t["data_offsets"])]))
        for name, t in header.items()
    }


def matrix(seed, rows, columns, scale):
    """Values that every float type holds exactly."""
    draw = random.Random(seed)
    return [[draw.randint(-100, 100) * scale for _ in range(columns)] for _ in range(rows)]


def flat(rows):
    return [value for row in rows for value in row]


def times(rows, x):
    return [sum(w * v for w, v in zip(row, x)) for row in rows]


WEIGHTS = {"gate": matrix("gate", E, H, 2**-9)} | {
    f"experts.{e}.{name}": matrix(f"{e}{name}", *shape, 2**-9)
    for e in range(E)
    for name, shape in (("w1", (WIDTH, H)), ("w3", (WIDTH, H)), ("w2", (H, WIDTH)))
}
HIDDEN = matrix("hidden", 5, H, 2**-6)
LATENT = {
    "routed_expert_down_proj": matrix("down", H, H, 2**-9),
    "routed_expert_up_proj": matrix("up", H, H, 2**-9),
    "routed_expert_norm": matrix("norm", 1, H, 2**-6),
}


def mixtral(x):
    """One token's experts, their weights and its output."""
    return mix(x, math.exp, x)


def kimi(x):
    """The same experts in a latent space. It is square, so swapped matrices would fit."""
    z = times(LATENT["routed_expert_down_proj"], x)
    ids, weights, sums = mix(x, lambda logit: 1 / (1 + math.exp(-logit)), z)
    rms = math.sqrt(math.hypot(*sums) ** 2 / H + 0.01)
    normed = [w * s / rms for w, s in zip(LATENT["routed_expert_norm"][0], sums)]
    return ids, weights, times(LATENT["routed_expert_up_proj"], normed)


def mix(router_input, score, x):
    scores = [score(logit) for logit in times(WEIGHTS["gate"], router_input)]
    ids = sorted(range(E), key=lambda e: -scores[e])[:K]
    weights = [scores[e] / sum(scores[i] for i in ids) for e in ids]
    outputs = []
    for e in ids:
        gate, up = times(WEIGHTS[f"experts.{e}.w1"], x), times(WEIGHTS[f"experts.{e}.w3"], x)
        inner = [g / (1 + math.exp(-g)) * u for g, u in zip(gate, up)]
        outputs.append(times(WEIGHTS[f"experts.{e}.w2"], inner))
    return ids, weights, times(zip(*outputs), weights)


def tensors_of(weights):
    return {
        f"{BLOCK}{name}.weight": ("BF16", [len(rows), len(rows[0])], flat(rows))
        for name, rows in weights.items()
    }


class Case(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.model = self.make_model("model")
        save(self.model / "model.safetensors", tensors_of(WEIGHTS))

    def make_model(self, name, **changes):
        folder = self.folder / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG | changes))
        return folder

    def make_latent(self, **changes):
        config = {"model_type": "kimi_linear", "first_k_dense_replace": 0, "n_shared_experts": 0}
        config |= {"moe_intermediate_size": WIDTH, "routed_scaling_factor": 1, "rms_norm_eps": 0.01}
        config |= {"routed_expert_hidden_size": H, "latent_moe_use_norm": True}
        self.model = self.make_model("latent", **config | changes)

    def moekit(self, *words, status=0, says="", **how):
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | how
        done = subprocess.run([MOEKIT, *map(str, words)], text=True, timeout=300, **how)
        self.assertEqual(done.returncode, status, f"{words}: {done.stdout} {done.stderr}")
        self.assertIn(says, done.stderr or "")
        return done.stdout

    def assert_output(self, got, rows, dtype="BF16", block=mixtral):
        """`got` holds the tensors that `run` wrote for these hidden states."""
        ids, weights, output = (flat(part) for part in zip(*map(block, rows)))
        self.assertEqual(got["topk_ids"], ("I32", [len(rows), K], ids))
        self.assertLess(math.dist(got["topk_weights"][2], weights), 1e-3)
        self.assertEqual(got["output"][:2], (dtype, [len(rows), H]))
        self.assertLess(math.dist(got["output"][2], output), 0.01 * math.hypot(*output))


def has_device():
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(CONFIG, config)
        config.flush()
        words = [MOEKIT, "explain", config.name, "--device", DEVICE]
        complaint = subprocess.run(words, capture_output=True, text=True).stderr
    return "no usable CUDA device" not in complaint and "no CUDA support" not in complaint


def main():
    if DEVICE != "cpu" and not has_device():
        print("skipped: there is no GPU")
        sys.exit(77)
    result = unittest.main(argv=sys.argv[:1] + sys.argv[3:], exit=False).result
    if result.testsRun == len(result.skipped):
        sys.exit("no test ran")
    sys.exit(not result.wasSuccessful())
