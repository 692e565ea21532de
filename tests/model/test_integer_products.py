"""The AVX2 kernel's 16-bit products against float64's."""

import bitsandbytes as bnb
import pytest
import torch

from adapter_hub.model.kernels.native.kernel import load_kernel
from adapter_hub.model.kernels.native.packing import Packer
from adapter_hub.model.weights import Quantized, dense
from tests.support.engines import needs_kernel

pytestmark = needs_kernel("avx2")
INPUTS, OUTPUTS = 192, 40  # two and a half panels


@pytest.fixture(params=["4-bit", "dense"])
def multiply(request):
    """Returns the kernel's x @ weight.T, and the true one."""
    kernel = load_kernel("avx2")

    def product(x, weight):
        packer = Packer(kernel, 0)
        if request.param == "dense":
            matrix = packer.rounded(weight)
        else:
            codes, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
            quantized = Quantized(codes, state)
            matrix, weight = packer.matrix(quantized, integer=True), dense(quantized)
        y = torch.empty(len(x), OUTPUTS)
        assert matrix.integer and kernel.hub_multiply(matrix, x.data_ptr(), len(x), y.data_ptr(), 2)
        return y.double(), x.double() @ weight.double().T

    torch.manual_seed(0)
    return product


def relative_error(actual, wanted):
    return ((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()


@pytest.mark.parametrize("rows", [*range(1, 14), 96, 97, 200])
def test_any_batch_is_closer_than_float16_would_be(multiply, rows):
    x, weight = torch.randn(rows, INPUTS), torch.randn(OUTPUTS, INPUTS)
    in_float16 = relative_error(x.half().double() @ weight.half().double().T, x.double() @ weight.double().T)
    assert relative_error(*multiply(x, weight)) < in_float16 / 1.5


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_largest_sums_do_not_overflow_and_an_outlier_does_not_drown_the_rest(multiply, size):
    signs = torch.randn(INPUTS).sign()
    x = torch.stack([signs, -signs, signs * (torch.arange(INPUTS) % 8 == 0), signs * 1e-3]) * size
    x[3, 5] = size
    assert relative_error(*multiply(x, signs.repeat(OUTPUTS, 1))) < 1e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(multiply, value):
    x = torch.randn(3, INPUTS)
    x[0, 70], x[1] = value, 0
    actual, wanted = multiply(x, torch.randn(OUTPUTS, INPUTS))
    assert not actual[0].isfinite().any() and not actual[1].any() and relative_error(actual[2:], wanted[2:]) < 1e-3
