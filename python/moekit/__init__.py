"""The Mixture-of-Experts layer of an LLM, for torch.

block = moekit.MoE.from_checkpoint("Qwen/Qwen3-30B-A3B", layer=0, device="cuda")
output = block(hidden_states)

`import moekit.transformers` adds `experts_implementation="moekit"` to transformers.
"""

from . import _abi
from ._block import MoE, explain, fused_experts
from ._describe import Options, Verdict

__all__ = ["MoE", "Options", "Verdict", "explain", "fused_experts"]
__version__: str = _abi.lib.moe_version().decode()
