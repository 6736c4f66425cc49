"""Finds an experts module's activation by trying it, since families spell theirs in many ways."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

_Formula = Callable[[Tensor, Tensor, float, float], Tensor]

# moe_activation's formulas, of gate, up, alpha and limit, by how many of the constants they use.
_FORMULAS: list[dict[str, _Formula]] = [
    {
        "swiglu": lambda g, u, a, L: silu(g) * u,
        "geglu": lambda g, u, a, L: gelu(g, approximate="tanh") * u,
        "geglu_erf": lambda g, u, a, L: gelu(g) * u,
        "relu2": lambda g, u, a, L: u.relu() ** 2,
    },
    {
        "swiglu_clamped": lambda g, u, a, L: silu(g.clamp(max=L)) * u.clamp(-L, L),
        "swiglu_step": lambda g, u, a, L: silu(g).clamp(max=L) * u.clamp(-L, L),
    },
    {
        "swiglu_oai": lambda g, u, a, L: silu(a * g.clamp(max=L)) / a * (u.clamp(-L, L) + 1),
        "situ": lambda g, u, a, L: a * (g / a).tanh() * g.sigmoid() * L * (u / L).tanh(),
    },
]


def _constants(host: torch.nn.Module) -> list[float]:
    values = (value for module in host.modules() for value in vars(module).values())
    return sorted({float(v) for v in values if type(v) in (int, float) and 0 < v < float("inf")})


@torch.no_grad()
def activation_of(host: Any) -> tuple[str, float, float]:
    """The name, alpha and limit."""
    sizes = torch.logspace(-1, 4, 24, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    if not host.has_gate:
        given = host.act_fn(up.clone())
    elif host.is_concatenated:
        given = host._apply_gate(torch.cat([gate, up], dim=-1))
    else:
        given = host._apply_gate(torch.stack([gate, up], dim=-1).flatten(1))
    # The two forms of GELU differ by 1e-3 at most, and the tails of either are rounding noise.
    tolerance = 1e-5 * (given.abs() + up.abs())
    for used, formulas in enumerate(_FORMULAS):
        fits = []
        for constants in itertools.product(_constants(host), repeat=used):
            alpha, limit = (0.0, 0.0, *constants)[-2:]
            for name, formula in formulas.items():
                miss = float(((formula(gate, up, alpha, limit) - given).abs() / tolerance).max())
                if miss <= 1:
                    fits.append((miss, name, alpha, limit))
        # With a high limit, a clamp before SiLU and one after it are both within the tolerance.
        if fits:
            return min(fits)[1:]
    raise NotImplementedError(f"moekit does not have the activation of {type(host).__name__}")
