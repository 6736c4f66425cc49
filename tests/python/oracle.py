"""Dequantizes the common layouts in torch, as a second opinion on the library's reader."""

import torch

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words, bits, awq=False):
    """The codes of each row."""
    codes = words.contiguous().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    return (codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) if awq else codes).long()


def spread(grid, shape):
    """For a matrix that its scales' patches tile exactly."""
    grid = grid.float().reshape(len(grid) if grid.ndim else 1, -1)
    rows, columns = shape[0] // grid.shape[0], shape[1] // grid.shape[1]
    return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def gptq_or_awq(parts, settings):
    bits, awq = settings["bits"], settings["quant_method"] == "awq"
    codes = unpack(parts["qweight"], bits, True).T if awq else unpack(parts["qweight"].T, bits)
    offset = not awq and settings.get("checkpoint_format") != "gptq_v2"
    zeros, scales = (unpack(parts["qzeros"], bits, awq).T + offset) % 2**bits, parts["scales"].T
    group = parts.get("g_idx", torch.arange(codes.shape[1]) // settings["group_size"]).long()
    return (codes - zeros[:, group]) * scales.float()[:, group]


def dequantize(parts, settings, shape):
    """In float32, which holds every product that a 16-bit scale can make."""
    if "qweight" in parts:
        return gptq_or_awq(parts, settings)
    data = parts.get("weight_packed", parts.get("weight"))
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if data.dtype == torch.int32:
        bits = 32 * data.shape[1] // shape[1]
        points = parts.get("weight_zero_point")
        zeros = 2 ** (bits - 1) if points is None else spread(unpack(points.T, bits).T, shape)
        values = unpack(data, bits) - zeros
    elif data.dtype == torch.uint8:
        values = torch.cat([E2M1, -E2M1])[unpack(data, 4)]
    else:
        values = data.float()
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    overall = parts.get("weight_scale_2", 1 / parts.get("weight_global_scale", 1))
    return values * spread(scales.float() * overall, shape)
