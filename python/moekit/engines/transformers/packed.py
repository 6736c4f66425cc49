"""What a model is once its experts are packed: whatever would miss them or edit them is refused.

The guards are set on that model's own modules, so no other model meets them.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.nn import Module, Parameter

from ..._block import MoE
from ..._layer import Layer, refuse_to_save

# What a placeholder allows, besides questions that begin "is_" or "_is_",
# and properties that are no tensors.
_HARMLESS = {
    *("size", "dim", "numel", "nelement", "stride", "storage_offset", "get_device"),
    *("requires_grad", "requires_grad_", "grad", "_grad", "__len__", "__hash__", "__dir__"),
}
# What torch.compile asks of every tensor that it comes across.
_FOR_COMPILERS = {"untyped_storage", "_base", "data_ptr"}


def _refuse(attempt: str) -> NoReturn:
    raise RuntimeError(
        f"these experts are packed for moekit, and cannot be saved, read, changed or adapted "
        f"({attempt}): do that to a model that has another experts_implementation, and then call "
        "moekit.transformers.pack(model)"
    )


class Placeholder(Parameter):
    """Has a packed parameter's shape, type and device, and no values."""

    @classmethod
    def like(cls, old: Tensor, device: torch.device) -> "Placeholder":
        if isinstance(old, cls):
            return old
        # The first forward pass may pack, in inference mode.
        with torch.inference_mode(False):
            # NaN, so that nothing that reads it behind torch's back looks like a result.
            one = torch.full((), torch.nan, dtype=old.dtype, device=device)
            made: Any = cls(one.expand(old.shape), old.requires_grad)
        made._is_hf_initialized = True
        return made

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        getter = name == "__get__"
        if getter or name == "__set__":
            name = getattr(function.__self__, "__name__", name)
        harmless = name in _HARMLESS or name.startswith(("is_", "_is_"))
        harmless = harmless or (name in _FOR_COMPILERS and TracingContext.try_get() is not None)
        # This function has the name of the harmless property.
        if function is torch.autograd.grad:
            _refuse("asking for a parameter's gradient")
        if harmless or getter:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            if harmless or not isinstance(result, Tensor):
                return result
        _refuse(f"`{name}` on a parameter")

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:
        """torch does not send this one through __torch_function__."""
        _refuse("`set_` on a parameter")

    def element_size(self) -> int:
        """The bytes are the block's, and a memory footprint must not count them twice."""
        return 0

    nbytes = 0

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Parameter of {list(self.shape)}, packed for moekit"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placeholder":
        meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
        return self.like(meta.requires_grad_(self.requires_grad), self.device)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_to_save()


class _Fixed(dict[str, Any]):
    """A packed host's parameters. torch and accelerate both write straight into this table."""

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self.get(name):
            _refuse(f"replacing {name}")

    def __delitem__(self, name: str) -> NoReturn:
        _refuse(f"removing {name}")

    def __reduce__(self) -> Any:
        return _Fixed, (dict(self),)


class PackedHost(Module):
    """Mixed into a host's class."""

    def __setattr__(self, name: str, value: Any) -> None:
        # The activation, its constants and the sizes were read when the block was made.
        old = vars(self).get(name, "")
        numeric = not name.startswith("_") and (old is None or type(old) in (int, float))
        if name in ("act_fn", "_apply_gate") or (numeric and value != old):
            _refuse(f"replacing {name}")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for child in (self.moekit, *self.children()):
            child._apply(fn)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The mixed class has no name to be found by.
        return _new_host, (type(self).__bases__[1],), self.__getstate__()


def _new_host(kind: type) -> Any:
    return object.__new__(_packed_class(kind))


@functools.cache
def _packed_class(kind: type) -> type:
    return type(kind.__name__, (PackedHost, kind), {"__module__": kind.__module__})


def attach(host: Any, layer: Layer, olds: Mapping[str, Any]) -> None:
    """Gives the host its block, and placeholders for the parameters `olds`."""
    block = MoE(layer)
    if hasattr(down := olds["down_proj"], "placements"):
        # transformers 5.17 sums the ranks' outputs only if it finds a sharded parameter.
        empty = torch.empty((0,) * down.ndim, dtype=down.dtype, device=layer.device)
        sharded = type(down).from_local(empty, down.device_mesh, down.placements)
        block.sharding = Parameter(sharded, requires_grad=False)
    host._parameters = _Fixed({n: Placeholder.like(old, layer.device) for n, old in olds.items()})
    host.register_load_state_dict_pre_hook(_check_state)
    host.__class__ = _packed_class(host.__class__)
    # Last, because other threads take the block to mean that all this is done.
    host.moekit = block


def packed_hosts(model: Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedHost)}


class _Checked:
    """Stands in for one module's method, and runs a check first.

    Unlike a bound method, it does not keep the module and its memory alive.
    """

    def __init__(self, module: Module, name: str, check: Callable[..., None]) -> None:
        self.module, self.name, self.check = weakref.ref(module), name, check

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        self.check(module, *args, **kwargs)
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def __reduce__(self) -> Any:
        return _Checked, (self.module(), self.name, self.check)


def _check_apply(module: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    for host in packed_hosts(module).values() if recurse else ():
        host.moekit._apply(fn)


def _check_state(module: Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    hosts = tuple(f"{prefix}{name}." if name else prefix for name in packed_hosts(module))
    if any(key.startswith(hosts) for key in state):
        refuse_to_save()


def _check_save(module: Module, *args: Any, **kwargs: Any) -> None:
    if packed_hosts(module):
        refuse_to_save()


def _check_adapter(module: Module, *args: Any, **kwargs: Any) -> None:
    if packed_hosts(module):
        _refuse("load_adapter")


_CHECKS: dict[str, Callable[..., None]] = {
    "_apply": _check_apply,
    "save_pretrained": _check_save,
    "load_adapter": _check_adapter,
}


def guard(model: Module, hosts: Mapping[str, Module]) -> None:
    """Makes the modules above these hosts refuse at once what a packed host would refuse midway.

    The guards do nothing until a host is packed.
    """
    paths = [name.split(".") for name in hosts]
    for above in {".".join(path[:depth]) for path in paths for depth in range(len(path))}:
        module = model.get_submodule(above)
        if "_apply" not in vars(module):
            module.register_load_state_dict_pre_hook(_check_state)
            for name, check in _CHECKS.items():
                if hasattr(type(module), name):
                    setattr(module, name, _Checked(module, name, check))
