"""The library's reader against oracle.py, on codes and zero points that no exporter would choose."""

import pytest
import torch
from exporters import E4M3, LAYOUTS
from oracle import dequantize

from moekit._quantization import Quantization

SHAPE = 128, 256
COMMON = """fp8_block fp8_static gptq gptq_act_order gptq_v2_int8 awq ct_fp8_channel ct_w4a16_channel
ct_w4a16_zeros ct_int8 ct_mxfp8 ct_mxfp4 ct_nvfp4 modelopt_nvfp4""".split()


def scrambled(tensor):
    codes = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8)
    if tensor.dtype == E4M3:
        codes[codes & 127 == 127] = 0  # NaN
    return codes.view(tensor.dtype).view(tensor.shape)


@pytest.mark.parametrize("layout", COMMON)
def test_any_codes_mean_the_same(layout):
    _, exporter, settings = LAYOUTS[layout][:3]
    parts, values = exporter(torch.randn(SHAPE))
    torch.testing.assert_close(dequantize(parts, settings, SHAPE), values, rtol=3e-7, atol=0)
    endings = {"weight", "qweight", "weight_packed", "weight_zero_point"}
    # GPTQ's tools disagree about a zero point of all ones, so its first format keeps its own.
    endings |= {"qzeros"} if layout in ("awq", "gptq_v2_int8") else set()
    parts |= {ending: scrambled(parts[ending]) for ending in sorted(endings & parts.keys())}
    matrix = Quantization({"quantization_config": settings}).read(["w"], parts, SHAPE, routed=False)
    expected = dequantize(parts, settings, SHAPE)
    torch.testing.assert_close(matrix.dequantized(), expected, rtol=3e-7, atol=0)
