"""The examples, as a user runs them."""

import runpy
from pathlib import Path

import models

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(monkeypatch, name, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_block_needs_no_download(monkeypatch, capsys):
    names = run(monkeypatch, "block.py")
    whole = names["block"](names["hidden_states"]).float()
    assert (names["output"] - whole).norm() < 0.01 * whole.norm()
    assert "128 experts of 768 x 2048" in capsys.readouterr().out


def test_generate(monkeypatch, capsys, tmp_path):
    models.build("granitemoe", eos_token_id=None).save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    run(monkeypatch, "generate.py", tmp_path)
    assert "moekit ran 32 times" in capsys.readouterr().out  # 16 tokens through 2 layers
