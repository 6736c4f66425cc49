"""python -m moekit.serve."""

import json
import re
import shutil
import sys

import pytest
import transformers
from exporters import LAYOUTS
from models import PROMPT, ask, build, load, save_tokenizer
from servers import serving

pytest.importorskip("fastapi")
pytest.importorskip("openai")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build("mixtral").save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def serve(model, log, *flags):
    return serving(
        [sys.executable, "-m", "moekit.serve", str(model), "--device", "cpu", *flags], log
    )


def test_completions_and_chat(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = load(model, "eager", dtype="float32").generate(prompt, max_new_tokens=5)
    expected = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
    with serve(model, tmp_path / "log", "--dtype", "float32") as url:
        completion = ask(url, model, "completions", prompt=PROMPT)
        chat = ask(url, model, "chat/completions", messages=[{"role": "user", "content": PROMPT}])
    assert completion["text"] == chat["message"]["content"] == expected != ""
    log = (tmp_path / "log").read_text()
    assert log.count("moekit: 2 MoE layers run cpu.modular on cpu with bf16\n") == 1
    assert f"running on {url}" in log
    assert "moekit: the experts ran 20 times" in log


@pytest.mark.parametrize(
    ("stored", "flags", "line"),
    [
        (None, ["--quantization", "mxfp8"], "cpu.modular on cpu with mxfp8"),
        pytest.param(
            "gptq",
            ["--moe-backend", "reference"],
            "reference.modular on cpu with int4",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_dummy_weights(model, stored, flags, line, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    if stored:
        config = json.loads((bare / "config.json").read_text())
        config["quantization_config"] = LAYOUTS[stored][2]
        (bare / "config.json").write_text(json.dumps(config))
    with serve(bare, tmp_path / "log", "--load-format", "dummy", *flags) as url:
        assert ask(url, bare, "completions", prompt=PROMPT)["finish_reason"]
    log = (tmp_path / "log").read_text()
    assert line in log and re.search("the experts ran [1-9]", log) and "MISSING" not in log


@pytest.mark.slow
def test_continuous_batching(model, tmp_path):
    flags = "--continuous-batching --cb-num-blocks 8 --cb-max-batch-tokens 32".split()
    with serve(model, tmp_path / "log", *flags) as url:
        assert ask(url, model, "completions", prompt=PROMPT)["text"]
    assert int(re.search(r"the experts ran (\d+) times", (tmp_path / "log").read_text())[1]) >= 10


@pytest.mark.slow
def test_a_refusal_stops_the_server(model, tmp_path):
    with (
        pytest.raises(RuntimeError, match="back end 'triton' belongs to another library"),
        serve(model, tmp_path / "log", "--moe-backend", "triton"),
    ):
        pass
