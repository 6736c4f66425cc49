"""from_pretrained with moekit: each layer is packed as it arrives, so no second copy builds up."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._describe import Options, configured_encoding, requested
from ..._layer import Layer
from ..._parallel import Parallel
from ..._stored import Scheme
from ..report import announce
from .checkpoint import StoredExperts, opened_slices, side_file, sort_tensors
from .dense import Expanded
from .hosts import NAME, describe, hosts_of, make_layer, pack_tensors, shard_of
from .packed import attach


class MoekitConfig(QuantizationConfigMixin):
    """Options for `from_pretrained(..., quantization_config=...)`, as in `moekit.Options`.

    Passing one selects moekit's experts.
    """

    def __init__(
        self,
        *,
        quantization: str | None = None,
        backend: str = "auto",
        activation_precision: int | None = None,
        batch_invariant: bool = False,
        parallel: Parallel | None = None,
    ) -> None:
        self.quant_method: Any = NAME
        self.quantization = quantization
        self.backend = backend
        self.activation_precision = activation_precision
        self.batch_invariant = batch_invariant
        self.parallel = parallel

    def to_dict(self) -> dict[str, Any]:
        # A process group has no JSON form.
        return {key: value for key, value in super().to_dict().items() if key != "parallel"}


class DummyConfig(MoekitConfig):
    """With an empty state dict, gives random weights in the format of `model`'s config."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(**options)
        self._model = model


def options_of(config: MoekitConfig) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if key in Options.__annotations__}


class _Divert(ConversionOps):
    def __init__(self, receive: Callable[[str, Tensor], None]) -> None:
        self.receive = receive

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        for name, value in input_dict.items():
            self.receive(name, value[0] if isinstance(value, list) else value)
        return {}


class Loader(HfQuantizer):
    """To transformers every checkpoint looks unquantized, and its experts are "quantized" here."""

    quantization_config: Any

    def __init__(self, config: MoekitConfig, stored: dict[str, Any] | None) -> None:
        super().__init__(config, pre_quantized=False)
        self.options, self.stored, self.scheme = options_of(config), stored, Scheme.of(stored)
        self.bytes_per_weight = _bytes_per_weight(config.quantization, stored)
        self.hosts: dict[str, Any] = {}
        self.arrived: dict[str, dict[str, Tensor]] = {}
        self.layers: dict[str, Layer] = {}
        self.parameters: dict[str, dict[str, Tensor]] = {}
        self.failure: Exception | None = None
        self.expanded = 0

    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def update_device_map(self, device_map: Any) -> Any:
        # Packed experts cannot move later.
        if device_map is None and torch.cuda.is_available():
            return {"": torch.device("cuda", torch.cuda.current_device())}
        return device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.hosts = required_hosts(model)
        # What can be refused without the weights is refused before they are read.
        for host in self.hosts.values():
            requested(describe(host, host.down_proj.shape), self.options)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name.rpartition(".")[0] in self.hosts

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        packed = self.param_needs_quantization(model, param_name) and self.bytes_per_weight
        return packed or param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Divert(self._receive)

    def _receive(self, full_name: str, tensor: Tensor) -> None:
        name, _, parameter = full_name.rpartition(".")
        host, tensors = self.hosts[name], self.arrived.setdefault(name, {})
        tensors[parameter] = tensor
        if len(tensors) < len(host._parameters):
            return
        del self.arrived[name]
        try:
            for key, given in tensors.items():
                wanted = getattr(host, key)
                _expect_size(f"{name}.{key}", given, getattr(wanted, "_local_tensor", wanted).shape)
            if self.failure is None:
                self.layers[name] = pack_tensors(host, tensors, self.options)
        except (ValueError, TypeError, RuntimeError, MemoryError) as error:
            # transformers would bury it in a table of conversions.
            self.failure = self.failure or error

    def load(
        self, usual: Callable[..., Any], model: Any, state: Any, files: Any, config: Any
    ) -> Any:
        """Stands in for _load_pretrained_model, which `usual` calls with a state dict."""
        self.hosts = hosts_of(model)
        devices = {name: _device_of(config.device_map, name) for name in self.hosts}
        dummy = isinstance(self.quantization_config, DummyConfig)
        with opened_slices(files if state is None else None) as slices:
            if slices:
                self.scheme = Scheme.of(self.stored, functools.partial(side_file, files))
                expanded, stored = sort_tensors(slices, self.scheme, _renamer(model, config))
                self.expanded = sum(isinstance(part, Expanded) for part in expanded.values())
                state = expanded if stored or self.expanded else None
            elif self.scheme.method and not dummy:
                raise NotImplementedError("moekit reads quantized weights only from safetensors")
            else:
                stored = {}
            with _keeping_shapes(model):
                result = usual(state)
            if self.failure is not None:
                raise self.failure
            for seed, (name, host) in enumerate(self.hosts.items()):
                if dummy:
                    self.layers[name] = self._pack_dummy(host, devices[name], seed)
                elif name in stored:
                    self.layers[name] = self._pack_stored(host, devices[name], stored[name])
                elif name not in self.layers:
                    raise ValueError(f"the checkpoint lacks weights of {name}")
        for name, host in self.hosts.items():
            self.parameters[name] = dict(host.named_parameters(recurse=False))
            result[0].missing_keys -= {f"{name}.{key}" for key in self.parameters[name]}
            _leave_empty(host, devices[name])
        if dummy:
            model._keys_to_ignore_on_load_missing = {".*"}
        return result

    def _whole_layer(self, host: Any, device: torch.device, encoding: Any) -> Layer:
        """One that takes unsharded matrices, and cuts them between scale groups itself."""
        desc = describe(host, host.down_proj.shape, encoding)
        options = {**self.options, "tensor_parallel": shard_of(host).tensor_parallel}
        return make_layer(host, desc, device, options)

    def _pack_stored(self, host: Any, device: torch.device, stored: StoredExperts) -> Layer:
        first = shard_of(host).first_expert
        stored.expect_count(len(host.down_proj))
        layer = self._whole_layer(host, device, stored.expert(host, first)[2].encoding())
        layer.set_experts(lambda e: stored.expert(host, first + e))
        return layer

    def _pack_dummy(self, host: Any, device: torch.device, seed: int) -> Layer:
        model = self.quantization_config._model
        encoding = configured_encoding(model) if self.scheme.method else None
        layer = self._whole_layer(host, device, encoding)
        layer.load_dummy(seed)
        return layer

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # Only now, because a block refuses the state_dict that loading asks for.
        for name, layer in self.layers.items():
            attach(self.hosts[name], layer, self.parameters.pop(name))
        remark = f"{self.expanded} quantized dense layers were expanded to {model.dtype}"
        announce(self.layers.values(), remark if self.expanded else "")
        self.hosts, self.layers = {}, {}
        # A config is also the recipe for new models, which have yet to be packed.
        del model.config.quantization_config
        return model


def required_hosts(model: Any) -> dict[str, Any]:
    hosts = hosts_of(model)
    if not hosts:
        raise ValueError(f"{type(model).__name__} has no MoE layer that is set to use moekit")
    spread = getattr(model.config, "distributed_config", None)
    llama4 = any(hasattr(host, "weight_on_input") for host in hosts.values())
    if spread is not None and ((spread.fsdp_size or 1) > 1 or llama4):
        raise NotImplementedError(
            "moekit's experts work neither with FSDP nor in a sharded Llama 4"
        )
    return hosts


def _leave_empty(host: Any, device: torch.device) -> None:
    """For the rest of loading, which would initialize or move parameters on the meta device."""
    for name, old in list(host.named_parameters(recurse=False)):
        new: Any = torch.nn.Parameter(torch.empty(0, dtype=old.dtype, device=device))
        new._is_hf_initialized = True
        setattr(host, name, new)


@contextlib.contextmanager
def _keeping_shapes(model: Any) -> Iterator[None]:
    """With a quantizer, transformers 5.17 takes any shape, even a router's for other experts."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    yield
    for name, tensor in model.state_dict().items():
        _expect_size(name, tensor, shapes.get(name, tensor.shape))


def _expect_size(name: str, tensor: Tensor, configured: torch.Size) -> None:
    if tensor.shape != configured:
        raise ValueError(
            f"size mismatch: {name} is {list(tensor.shape)} in the checkpoint, and "
            f"{list(configured)} in the config"
        )


def _bytes_per_weight(quantization: str | None, stored: dict[str, Any] | None) -> float:
    """For device_map="auto", with room for scales; 0 for unquantized weights."""
    if not quantization and not stored:
        return 0
    stored = stored or {}
    groups = (stored.get("config_groups") or {}).values()
    bits = [stored.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    names = (quantization, *map(stored.get, ("quant_method", "quant_algo", "expert_dtype")))
    return 0.6 if 4 in bits or any(str(name).endswith("4") for name in names) else 1.05


def _device_of(device_map: Any, name: str) -> torch.device:
    place = get_device(device_map or {"": "cpu"}, f"{name}.down_proj")
    places = {str(other) for other in (device_map or {}).values()}
    if place == "disk" or (str(place) == "cpu" and places - {"cpu", "disk"}):
        raise NotImplementedError(
            f"device_map offloads {name} to the {place}, and moekit's experts cannot be offloaded"
        )
    return torch.device(place)


def _renamer(model: Any, config: Any) -> Callable[[str], str]:
    """From a checkpoint's names to the model's."""
    renamings = [rule for rule in config.weight_mapping or () if isinstance(rule, WeightRenaming)]
    names = model.state_dict()

    def place(key: str) -> str:
        name: str = rename_source_key(key, renamings, [], model.base_model_prefix, names)[0]
        return name if name in names else ""

    return place
