"""The native kernel's matmuls against float64's, in every format and with every instruction set."""

from functools import partial

import bitsandbytes as bnb
import gguf
import numpy as np
import pytest
import torch

from adapter_hub.model.kernels.native.packing import PACKED_TYPES, Packed, Packer, look_up, share_input, unpack
from adapter_hub.model.quant.bnb import BnbWeight
from adapter_hub.model.quant.dense import DenseWeight
from adapter_hub.model.quant.ggml import Blocks
from tests.support import quantized
from tests.support.emulation import INSTRUCTION_SETS, kernel_for
from tests.support.engines import needs_kernel

pytestmark = needs_kernel("avx2")
INPUTS, OUTPUTS = 512, 72  # the last panel is not full
STORED = {
    "int4": quantized.int4,
    "int4 symmetric": partial(quantized.int4, group=INPUTS, zero_points=False),
    "int4 act-order": partial(quantized.int4, group=32, order_seed=0),
    "fp8": quantized.fp8,
}
KINDS = ["NF4", "rounded", *PACKED_TYPES, *STORED]
STEPS_AT = {"Q4_K": slice(0, 4), "Q6_K": slice(208, 210)}


@pytest.fixture(params=INSTRUCTION_SETS)
def kernel(request):
    torch.manual_seed(0)
    return kernel_for(request.param)


def random_blocks(kind):
    """Any bits but for the steps, since the gguf package cannot make the K types."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (OUTPUTS * INPUTS // length, size), dtype=torch.uint8)
    steps = blocks[:, STEPS_AT.get(kind, slice(0, 2))]
    steps.copy_((torch.randn(len(blocks), steps.shape[1] // 2) / 100).half().view(torch.uint8))
    return Blocks(blocks.view(OUTPUTS, -1), kind, (OUTPUTS, INPUTS))


def packed_as(kernel, kind, weight=None):
    """The packed matrix, and the values that it stands for."""
    weight = torch.randn(OUTPUTS, INPUTS) if weight is None else weight
    if kind == "NF4":
        weight = BnbWeight(*bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    elif kind in STORED:
        weight = STORED[kind](OUTPUTS, INPUTS)
    else:
        weight = DenseWeight(weight) if kind == "rounded" else random_blocks(kind)
    return weight.pack_head(Packer(kernel, 0), rounded=True), weight.dequantize()


def matmul(kernel, packed, x, integer=True, threads=1):
    y = torch.empty(len(x), OUTPUTS)
    assert kernel.hub_multiply(packed.matrix(integer), x.data_ptr(), len(x), y.data_ptr(), threads)
    return y


def relative_error(actual, x, weight):
    wanted = x.double() @ weight.double().T
    return ((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()


@pytest.mark.parametrize("kind", ["NF4", *PACKED_TYPES])
def test_packing_keeps_every_value_in_about_the_same_bytes(kernel, kind):
    packed, weight = packed_as(kernel, kind)
    moved = Packed(packed.data.clone())
    packed.data.zero_()
    assert moved.shape == weight.shape and unpack(kernel, moved.matrix()).equal(weight)
    ids = torch.tensor([71, 0, 17, 17, 64])
    assert look_up(kernel, moved.matrix(), ids).equal(weight[ids])
    with pytest.raises(IndexError):
        look_up(kernel, moved.matrix(), torch.tensor([OUTPUTS]))
    if kind != "NF4":
        columns = -(-OUTPUTS // kernel.hub_panel()) * kernel.hub_panel()
        assert moved.data.nbytes / columns < 1.12 * random_blocks(kind).data.shape[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("integer", [True, False])
def test_any_batch_gives_a_row_the_same_bits_and_is_closer_than_float16(kernel, kind, integer):
    (packed, weight), x = packed_as(kernel, kind), torch.randn(110, INPUTS)
    whole = matmul(kernel, packed, x, integer, threads=2)
    in_float16 = relative_error(x.half().double() @ weight.half().double().T, x, weight)
    assert relative_error(whole, x, weight) < (in_float16 / 1.5 if integer or kind == "rounded" else 1e-6)
    for rows in range(1, 14):
        assert matmul(kernel, packed, x[rows : 2 * rows], integer).equal(whole[rows : 2 * rows])


@pytest.mark.parametrize("kind", ["NF4", "rounded"])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_largest_sums_do_not_overflow_and_an_outlier_does_not_drown_the_rest(kernel, kind, size):
    signs = torch.randn(INPUTS).sign()
    x = torch.stack([signs, -signs, signs * (torch.arange(INPUTS) % 8 == 0), signs * 1e-3]) * size
    x[3, 5] = size
    packed, weight = packed_as(kernel, kind, signs.repeat(OUTPUTS, 1))
    few = matmul(kernel, packed, x)
    assert relative_error(few, x, weight) < 1e-3
    assert matmul(kernel, packed, x.repeat(2, 1)).equal(few.repeat(2, 1))  # many rows may add inputs to weights


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(kernel, kind):
    (packed, weight), x = packed_as(kernel, kind), torch.randn(5, INPUTS)
    x[:3, 70], x[3] = torch.tensor([torch.nan, torch.inf, -torch.inf]), 0
    y = matmul(kernel, packed, x)
    assert not y[:3].isfinite().any() and not y[3].any() and relative_error(y[4:], x[4:], weight) < 1e-3


@pytest.mark.parametrize(("kind", "inputs"), [("Q4_1", 64), ("Q8_0", 96), ("F16", 64)])
def test_a_gguf_matrix_that_is_not_packed_takes_16_bits(kernel, kind, inputs):
    data = gguf.quantize(torch.randn(64, inputs).numpy(), gguf.GGMLQuantizationType[kind])
    blocks = Blocks(torch.from_numpy(data.view(np.uint8)), kind, (64, inputs))
    packed = blocks.pack(Packer(kernel, 0))
    assert packed.data.nbytes < 2.1 * 64 * inputs and unpack(kernel, packed.matrix()).equal(
        blocks.dequantize().half().float()
    )


@pytest.mark.parametrize("kind", STORED)
def test_int4_and_fp8_keep_every_value_when_their_bytes_move(kernel, kind):
    packed, weight = packed_as(kernel, kind)
    moved = Packed(packed.data.clone())
    packed.data.zero_()
    assert unpack(kernel, moved.matrix()).equal(weight)


def test_a_matrix_in_another_order_does_not_read_the_first_ones_rounded_input(kernel):
    packed = [quantized.int4(8, INPUTS, order_seed=seed).pack(Packer(kernel, 0)) for seed in (0, 0, 1, None)]
    share_input(matrices := [one.matrix(integer=True) for one in packed])
    assert [matrix.integer for matrix in matrices] == [1, 1, 0, 0]
