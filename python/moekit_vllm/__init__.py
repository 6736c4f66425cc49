"""vLLM's entry point. It is apart from `moekit`, so that without the switch nothing is loaded, and
so that with it a failure stops vLLM, which only logs a plug-in that it cannot import."""

import os


def register() -> None:
    switch = os.environ.get("MOEKIT_VLLM", "")
    if switch not in ("", "0"):
        from moekit._vllm import install

        install(backend="auto" if switch == "1" else switch)
