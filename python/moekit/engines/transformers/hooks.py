"""Registers moekit with transformers.

Its experts interface knows only the forward call, and a quantized checkpoint's own method cannot be
overridden, so a few functions are wrapped. A model that does not select moekit passes through them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import modeling_utils
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_utils import PreTrainedModel

from ..._block import MoE
from ..._layer import refuse_to_save
from .checkpoint import opened_slices, quantized_matrices
from .hosts import NAME, adopt, experts_forward, hosts_of
from .loading import Loader, MoekitConfig, required_hosts


def _selects_moekit(config: Any) -> bool:
    parts = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
    own = getattr(config, "_experts_implementation", None)
    return own == NAME or any(_selects_moekit(part) for part in parts if part is not None)


def is_packed(model: Any) -> bool:
    return any(hasattr(host, NAME) for host in model.modules())


def get_hf_quantizer(
    usual: Callable[..., Any], config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(asked, MoekitConfig) and not _selects_moekit(config):
        if (other := config._experts_implementation) not in (None, "auto"):
            raise ValueError(f"a MoekitConfig contradicts experts_implementation={other!r}")
        config._experts_implementation = NAME
    if not _selects_moekit(config):
        return usual(config, asked, device_map, *args, **kwargs)
    if kwargs.get("gguf_file") or not (asked is None or isinstance(asked, MoekitConfig)):
        raise NotImplementedError(
            "moekit's experts take no GGUF file, and no quantization_config but a MoekitConfig"
        )
    stored = None
    for part in (config.get_text_config(decoder=True), config):
        stored = vars(part).pop("quantization_config", None) or stored
    if stored is not None and not isinstance(stored, dict):
        stored = stored.to_dict()
    if not (asked or stored or device_map) and torch.cuda.is_available():
        # This is the first half of from_pretrained(...).to("cuda"), so packing must wait.
        return None, config, device_map
    loader = Loader(asked or MoekitConfig(), stored)
    return loader, config, loader.update_device_map(device_map)


def _load_pretrained_model(
    usual: Callable[..., Any], model: Any, state: Any, files: Any, config: Any, **kwargs: Any
) -> Any:
    loader = config.hf_quantizer
    # A loader that has finished has no hosts; adapters come through here later.
    if isinstance(loader, Loader) and loader.hosts:
        return loader.load(functools.partial(usual, **kwargs), model, state, files, config)
    if _selects_moekit(model.config):
        required_hosts(model)
    if loader is None and _selects_moekit(model.config):
        # Packing was put off for a 16-bit model. ModelOpt may say otherwise only in a side file,
        # and transformers would drop the scales.
        with opened_slices(files) as slices:
            if quantized := quantized_matrices(slices):
                raise ValueError(
                    f"{min(quantized)} is quantized, and config.json does not say so: pass a "
                    "device_map, so that moekit can pack the experts while they load"
                )
    return usual(model, state, files, config, **kwargs)


def post_init(usual: Callable[..., Any], model: Any) -> None:
    usual(model)
    if model.config._experts_implementation == NAME:
        adopt(model)


def set_experts_implementation(
    usual: Callable[..., Any], model: Any, experts_implementation: Any
) -> None:
    before = model.get_experts_implementation()
    packed = {name for name, host in hosts_of(model).items() if hasattr(host, NAME)}
    usual(model, experts_implementation)
    hosts = hosts_of(model)
    if packed - hosts.keys():
        usual(model, before)
        raise RuntimeError("these experts are packed for moekit: load the model again to switch")
    if isinstance(experts_implementation, str) and experts_implementation != NAME and hosts:
        raise NotImplementedError(
            f"{type(model).__name__} cannot be switched from moekit: load the model again"
        )
    if experts_implementation == NAME and not hosts:
        raise NotImplementedError(
            f"{type(model).__name__} has no experts that can be switched to moekit after loading"
        )


def save_pretrained(usual: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    # Before the config is written, which would leave half a checkpoint.
    if is_packed(model):
        refuse_to_save()
    return usual(model, *args, **kwargs)


def _apply(usual: Callable[..., Any], model: Any, fn: Any, recurse: bool = True) -> Any:
    # The blocks refuse first, or .to() would leave the layers before them moved or rounded.
    for module in model.modules() if recurse else ():
        if isinstance(module, MoE):
            module._apply(fn)
    return usual(model, fn, recurse)


def _wrap(owner: Any, wrapper: Callable[..., Any]) -> None:
    usual = getattr(owner, wrapper.__name__)

    @functools.wraps(usual)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, *args, **kwargs)

    static = isinstance(vars(owner).get(wrapper.__name__), staticmethod)
    setattr(owner, wrapper.__name__, staticmethod(wrapped) if static else wrapped)


def install() -> None:
    ExpertsInterface.register(NAME, experts_forward)
    _wrap(modeling_utils, get_hf_quantizer)
    for wrapper in (_load_pretrained_model, post_init, set_experts_implementation, save_pretrained):
        _wrap(PreTrainedModel, wrapper)
    _wrap(PreTrainedModel, _apply)
