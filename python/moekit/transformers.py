"""moekit's experts in transformers.

import moekit.transformers
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="moekit")
"""

from transformers import PreTrainedModel

from .engines.report import announce
from .engines.transformers import hooks as _hooks
from .engines.transformers import hosts as _hosts
from .engines.transformers import loading as _loading
from .engines.transformers.loading import MoekitConfig

__all__ = ["MoekitConfig", "pack"]


def pack(model: PreTrainedModel, config: MoekitConfig | None = None) -> None:
    """Switches a model that is in memory to moekit, and packs its experts where they are.

    Each layer's old weights are released before the next is packed. Without this call, a model that
    is set to "moekit" and is not yet packed does the same during its first forward pass, which must
    then be neither compiled nor captured.
    """
    before = model.get_experts_implementation()
    if not _hosts.hosts_of(model):
        model.set_experts_implementation(_hosts.NAME)
    hosts = [h for h in _loading.required_hosts(model).values() if not hasattr(h, _hosts.NAME)]
    if config is not None and not hosts:
        raise RuntimeError("the experts are already packed, so the config cannot be applied")
    options = _loading.options_of(config or MoekitConfig())
    try:
        layers = [_hosts.pack_in_place(host, options) for host in hosts]
    except Exception:
        # Or else the next forward pass would pack them, without the options.
        if not _hooks.is_packed(model):
            model.set_experts_implementation(before)
        raise
    if layers:
        announce(layers)


_hooks.install()
