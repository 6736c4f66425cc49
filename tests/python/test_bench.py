"""The benchmarks, at their smallest."""

import csv
import runpy
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        assert not runpy.run_path(BENCH / script)["main"]()
        return capsys.readouterr().out

    return run


def test_decode(run, device):
    output = run("decode.py", "--tiny", "--device", device)
    assert "x grouped_mm" in output and "fused_experts adds" in output


def test_peers(run, device):
    output = run("peers.py", "--shape", "tiny", "--tokens", "1,20", "--device", device)
    rows = list(csv.DictReader(output.splitlines()))
    assert {"moekit bf16", "transformers grouped_mm"} <= {row["peer"] for row in rows}
    assert all(float(row["rel_err"]) < 0.01 for row in rows)
