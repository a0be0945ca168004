"""Integer layers against the same layers in floats."""

import math
import operator
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from unittest.mock import patch

import pytest
import scipy
import torch
import torch.nn.functional as F
from helpers import seeded
from hypothesis import given
from hypothesis import strategies as st

from lpaa.engine import paths
from lpaa.engine.depthwise import is_wide_depthwise
from lpaa.engine.elementwise import Elementwise
from lpaa.engine.groups import with_full_groups
from lpaa.engine.image_rounding import ImageRounding
from lpaa.engine.int8 import Int8, NarrowInt8
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernels, lower
from lpaa.engine.onednn import OneDNN
from lpaa.engine.products import Product, quantised
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.rounding import rotate_rows
from lpaa.engine.routes import COPIES
from lpaa.engine.row_rounding import RowRounding
from lpaa.engine.signs import is_never_negative
from lpaa.engine.trace import trace
from lpaa.engine.winograd import tiling_for, winograd

pytestmark = pytest.mark.skipif(not paths.is_x86(), reason="integer kernels need an x86 CPU")
widths = st.integers(2, 100)
sides = st.integers(5, 15)


@pytest.fixture(scope="module", params=[NarrowInt8, Int8])
def kernels(request):
    with pytest.MonkeyPatch.context() as patched:
        if not paths._cpu_has_vnni():  # fewer levels let any CPU run VNNI's code
            patched.setattr(Int8, "weight_levels", 63)
            patched.setattr(Product, "reach", 90)
        yield request.param()


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def drawn(*shape):
    with seeded(0):
        return torch.randn(shape)


def worst_row(found, expected, axis):
    """The largest error of a pixel or token, beside the size of a usual one."""
    assert found.shape == expected.shape
    error = (found.float() - expected).norm(dim=axis)
    return error.max() / expected.norm(dim=axis).square().mean().sqrt()


def in_integers(kernels, function, x):
    graph = trace(lambda x: [function(x)], x.clone())
    rewrite(graph)
    lower(graph, kernels, kernels)
    assert not x.numel() or any(
        isinstance(n.target, RowRounding | ImageRounding) for n in graph.nodes
    )
    return Program(graph)(x)[0]


paddings = st.tuples(st.integers(0, 2), st.integers(0, 2))


@given(st.integers(1, 3), st.integers(1, 2), paddings, st.integers(1, 3), st.booleans())
def test_integer_convolutions_are_exact_on_each_images_levels(size, stride, padding, count, relu):
    most = 254 if relu else 127
    with seeded(0):
        weight = torch.randint(-63, 64, (9, 33, size, size)).float()
        x = torch.randint(-most, most + 1, (count, 33, 7, 5)).float()
    weight[:, 0], x[:, 0, 0, 0] = 63, most
    scales = 64.0 ** torch.arange(count).view(-1, 1, 1, 1)
    layer = Layer(weight, drawn(9), (stride, stride), padding)

    def function(x):
        return layer(x.relu() if relu else x)

    with patch.object(Int8, "weight_levels", 63):
        found = in_integers(Int8(), function, x * scales)

    torch.testing.assert_close(found / scales, function(x * scales) / scales, rtol=1e-5, atol=0.5)


@given(paddings, st.integers(1, 2), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_images_are_padded_with_zeros_level(padding, count, height, width, is_signed):
    x = drawn(count, 33, height, width).abs().bfloat16()
    rounding = ImageRounding(Elementwise(None, x.shape, x.dtype), padding, is_signed=is_signed)

    levels, steps, _ = rounding(x)

    expected = F.pad(x.float() / steps, (padding[1],) * 2 + (padding[0],) * 2) + 128 * is_signed
    assert (levels - expected).abs().max() <= 0.5001
    assert levels.amax((1, 2, 3)).tolist() == [255 if is_signed else 254] * count


def test_a_float_that_is_stored_as_a_larger_one_does_not_wrap_around():
    x = torch.ones(1, 32, 2, 2).bfloat16()
    just_rounds_up = Elementwise((operator.mul, None, 1 + 2**-8 + 2**-20), x.shape, x.dtype)

    for is_signed in (False, True):
        assert (ImageRounding(just_rounds_up, (0, 0), is_signed=is_signed)(x)[0] == 255).all()


@pytest.mark.parametrize(
    ("function", "is_proved"),
    [
        (lambda x: F.max_pool2d(x.relu(), 2).clone(), True),
        (lambda x: torch.cat([F.relu6(x), x.sigmoid() * x.relu()], 1), True),
        (lambda x: F.avg_pool2d(F.hardsigmoid(x), 2), True),
        (lambda x: F.avg_pool2d(x.relu(), 2, divisor_override=-1), False),
        (lambda x: torch.cat([x.relu(), x], 1), False),
        (lambda x: x.relu() * -1.0, False),
        (lambda x: x.sigmoid() * x, False),
        (lambda x: reduce(lambda h, _: h * h.clone(), range(40), x.sigmoid()), True),
        (F.hardtanh, False),
        (lambda x: (h := x.relu(), h[:, 0].sub_(1))[0], False),
    ],
)
def test_what_is_known_to_have_no_sign(function, is_proved):
    x = drawn(1, 4, 4, 4)
    graph = trace(lambda x: [function(x)], x)

    assert is_never_negative(graph.output_node().args[0][0]) == is_proved
    assert (function(x).min() >= 0) == is_proved


@given(*[st.sampled_from([1, 2, 3, 4, 8, 12])] * 3, st.integers(1, 2))
def test_merged_groups_are_the_same_convolution(groups, inputs, outputs, stride):
    layer = Layer(drawn(groups * outputs, inputs, 3, 2), stride=(stride, 1), groups=groups)
    x = drawn(2, groups * inputs, 5, 4)
    backward = replace(layer, backward_to=(5, 4))

    torch.testing.assert_close(with_full_groups(layer)(x), layer(x))
    torch.testing.assert_close(
        with_full_groups(backward)(layer(x)), backward(layer(x)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("groups", "width", "merged"), [(32, 4, 16), (32, 2, 8), (4, 12, 2), (32, 8, 32), (32, 1, 32)]
)
def test_groups_merge_until_they_fill_vectors(groups, width, merged):
    layer = Layer(drawn(groups * width, width, 3, 3), groups=groups)

    assert with_full_groups(layer).groups == merged


def test_each_token_has_a_scale_of_its_own(kernels):
    layer = Layer(drawn(9, 40), drawn(9) * 1e-12)
    x = drawn(5, 40) * torch.tensor([[1e-9], [1e-3], [1], [1e3], [1e9]])

    error = in_integers(kernels, layer, x) - layer(x)

    assert (error.norm(dim=1) / layer(x).norm(dim=1)).max() < 0.03


@given(widths)
def test_rows_take_hadamards_rotation_but_for_a_last_partial_vector(width):
    signs = [1, 1, 1, -1, 1, 1, -1, 1, 1, 1, 1, -1, -1, -1, 1, -1]
    signs += [1, 1, 1, -1, 1, 1, -1, 1, -1, -1, -1, 1, 1, 1, -1, 1]
    block = torch.tensor(signs)[:, None] * torch.from_numpy(scipy.linalg.hadamard(32)) / 32**0.5
    rotation = torch.eye(width)

    rotate_rows(width, width, rotation)

    expected = torch.block_diag(*[block] * (width // 32), torch.eye(width % 32))
    order = (expected.T @ rotation).argmax(0)  # any will do, if weights and inputs share it
    assert sorted(order.tolist()) == list(range(width))
    torch.testing.assert_close(rotation, expected[:, order])


@given(widths)
def test_a_row_is_rounded_in_the_order_of_its_weights(width):
    x, rotation = drawn(3, width), torch.eye(width)
    rotate_rows(width, width, rotation)
    rounding = RowRounding(Elementwise(None, x.shape, x.dtype), 1, Product, torch.Size((3, 1)))

    levels, steps, _ = rounding(x)

    assert (levels - (x @ rotation / steps + Product.reach + 1)).abs().max() <= 0.5001


def test_a_huge_channel_does_not_round_the_others_away(kernels):
    weight, x = drawn(96, 64).split([16, 80])
    x[:, 7] = 100
    layer = Layer(weight)

    error = in_integers(kernels, layer, x) - layer(x)

    # What differs from row to row. Steps of 100 / 127 would make it wrong by 23%.
    assert error.std(0).mean() / layer(x).std(0).mean() < 0.07


@pytest.mark.parametrize("shape", [(5, 40), (1, 40, 3, 3)])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_rounding_to_bytes_does_not_hide_a_broken_number(kernels, shape, value):
    layer, x = Layer(drawn(9, *shape[1:])), drawn(*shape)
    x.view(-1)[5] = value

    assert not in_integers(kernels, layer, x)[0].isfinite().any()


@pytest.mark.parametrize("shape", [(0, 40), (0, 40, 3, 3)])
def test_an_integer_layer_takes_an_empty_batch(kernels, shape):
    layer, x = Layer(drawn(9, *shape[1:])), drawn(*shape)

    assert in_integers(kernels, layer, x).shape == layer(x).shape


def test_rounding_errors_cancel_within_a_kernel():
    integers, scales, response = quantised(torch.tensor([[[[0.4, 0.4, 0.4]], [[0, 0, -63.0]]]]), 63)

    # Running sums 0.4, 0.8, 1.2 round to 0, 1, 1.
    assert integers.flatten().tolist() == [0, 1, 0, 0, 0, -63]
    assert (scales.item(), response.item()) == (1, -62)


@pytest.mark.parametrize("value", [1e-12, 1.0, -1e6])
def test_the_largest_products_do_not_saturate(kernels, value):
    layer = Layer(torch.ones(24, 64, 3, 3), padding=(1, 1))
    x = torch.full((1, 64, 5, 5), value).contiguous(memory_format=torch.channels_last)

    found = in_integers(kernels, layer, x)

    torch.testing.assert_close(found, layer(x), rtol=1e-3, atol=0)


def test_the_largest_rows_do_not_saturate(kernels):
    rows = torch.ones(8, 64)
    rotate_rows(64, 64, rotation := torch.eye(64))
    rows = rows @ rotation.T  # so that every byte of both factors is the largest

    found = in_integers(kernels, Layer(rows), rows)

    torch.testing.assert_close(found, torch.full((8, 8), 64.0))


@given(sides, sides, st.integers(0, 2), st.integers(0, 2), st.booleans())
def test_winograds_tiles_cover_any_image(height, width, top, left, relu):
    layer = Layer(drawn(64, 32, 3, 3), drawn(64) * 10, padding=(top, left), relu=relu)
    x = drawn(2, 32, height + 3, width + 2)

    assert worst_row(winograd(layer, x.shape, tiling_for(layer, x.shape))(x), layer(x), 1) < 0.15


@given(sides, sides, st.integers(1, 20), st.sampled_from([32, 64]))
def test_winograds_bands_change_no_bit(height, width, tiles, outputs):
    layer = Layer(drawn(outputs, 32, 3, 3), drawn(outputs), padding=(1, 0))
    x = drawn(3, 32, height + 4, width + 6)
    whole = winograd(layer, x.shape, tiling := tiling_for(layer, x.shape))(x)

    with patch.multiple("lpaa.engine.winograd", _BAND_BYTES=0, _BAND_TILES=tiles):
        assert torch.equal(winograd(layer, x.shape, tiling)(x), whole)


@pytest.mark.parametrize(
    ("side", "outputs", "limit"), [(6, 64, 0.025), (12, 64, 0.065), (12, 32, 0.025)]
)
def test_winograds_method_is_wrong_by_little_more_than_its_rounding(side, outputs, limit):
    layer = Layer(drawn(outputs, 64, 3, 3), padding=(1, 1))
    x = drawn(2, 64, side, side) * torch.tensor([1e-9, 1e9]).view(2, 1, 1, 1)

    error = winograd(layer, x.shape, tiling_for(layer, x.shape))(x) - layer(x)

    # Both factors are rounded to 2.6 / 90 of their deviation, which is 1.2% of their product.
    # Tiles of 2 multiply that by 1.7, and tiles of 4 by 4.8.
    shares = error.flatten(1).norm(dim=1) / layer(x).flatten(1).norm(dim=1)
    assert shares.max() < limit


@pytest.mark.parametrize(
    ("weight", "settings", "side"),
    [
        ((32, 40, 3, 3), {}, 12),
        ((32, 32, 3, 3), {"groups": 2}, 12),
        ((32, 32, 3, 3), {"dilation": (2, 2)}, 14),
        ((32, 32, 3, 3), {"stride": (2, 1)}, 12),
        ((32, 32, 3, 1), {}, 12),
        ((32, 32, 3, 3), {}, 4),
    ],
)
def test_layers_that_winograds_method_does_not_suit_run_without_it(weight, settings, side):
    layer = Layer(drawn(*weight), **settings)
    x = drawn(2, weight[1] * layer.groups, side, side + 1)

    assert tiling_for(layer, x.shape) is None
    assert worst_row(in_integers(NarrowInt8(), layer, x), layer(x), 1) < 0.06


@given(st.integers(32, 100), st.integers(1, 9), st.integers(3, 9), *[st.integers(2, 4)] * 2)
def test_a_wide_depthwise_layer_stays_exact(channels, height, width, top, left):
    weight, x = drawn(channels, 1, 2 * top + 1, 2 * left + 1), drawn(2, channels, height, width)
    bias = drawn(channels) if height % 2 else None
    layer = Layer(weight, bias, padding=(top, left), groups=channels, relu=width % 2 == 0)

    assert is_wide_depthwise(layer, x.shape)
    found = NarrowInt8().layer(layer, x.shape, x.dtype)(x)
    torch.testing.assert_close(found, layer(x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("outputs", "settings", "width"),
    [
        (64, {}, 9),
        (32, {"stride": (1, 2)}, 9),
        (32, {"dilation": (2, 1)}, 9),
        (32, {"padding": (2, 1)}, 9),
        (32, {}, 2),
    ],
)
def test_other_depthwise_layers_stay_with_onednn(outputs, settings, width):
    layer = Layer(drawn(outputs, 1, 5, 5), **{"padding": (2, 2), "groups": 32} | settings)
    x = drawn(2, 32, 9, width).contiguous(memory_format=torch.channels_last)

    assert not is_wide_depthwise(layer, x.shape)
    torch.testing.assert_close(NarrowInt8().layer(layer, x.shape, x.dtype)(x), layer(x))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "channels"), [(OneDNN, 3), (OneDNN, 40), (Kernels, 3)])
@given(pairs, pairs, st.integers(0, 4), st.integers(1, 2), sides)
def test_a_strided_gradient_by_taps_or_phases_is_autograds(
    dtype, kind, channels, window, stride, padding, dilation, side
):
    geometry = (stride[0] + 1, stride[1]), (padding, 4 - padding), (dilation, 1)
    weight, x = drawn(8, channels, *window), drawn(2, channels, side, 7).requires_grad_()
    out = F.conv2d(x, weight, None, *geometry)
    layer = Layer(weight, None, *geometry, backward_to=(side, 7))

    kernels = OneDNN(widens=True) if kind is OneDNN else kind()
    found = kernels.layer(layer, out.shape, dtype)(out.detach().to(dtype))

    (expected,) = torch.autograd.grad(out, x, out)
    assert worst_row(found, expected, 1) < (1e-5 if dtype == torch.float32 else 0.03)


def test_a_first_layers_gradient_keeps_its_faint_parts(kernels):
    weight, fading = drawn(64, 3, 7, 7), torch.logspace(0, -6, 16)

    def gradient(x):
        out = F.conv2d(leaf := x.detach().requires_grad_(), weight, None, 2, 3)
        return torch.autograd.grad(out, leaf, out.detach() * fading)[0]

    found, expected = in_integers(kernels, gradient, x := drawn(2, 3, 32, 32)), gradient(x)

    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.05


def lowered(function, x, kernels):
    """The graph of a result and its gradient, and how far each is from autograd's."""

    def both_passes(x):
        result = function(leaf := x.detach().requires_grad_())
        return result, *torch.autograd.grad(result, leaf, result.detach())

    graph, before = trace(both_passes, torch.rand_like(x)), x.clone()
    rewrite(graph)
    lower(graph, kernels, kernels)
    pairs = zip(Program(graph)(x), both_passes(x), strict=True)
    assert torch.equal(x, before)
    return graph, [(found - expected).norm() / expected.norm() for found, expected in pairs]


@given(st.integers(32, 100), st.permutations(range(3)))
def test_an_activation_between_products_takes_no_pass_of_its_own(kernels, width, order):
    first, second, bias = drawn(70, width) / 8, drawn(33, 70) / 8, drawn(70)
    x = torch.empty_permuted((2, 5, width), order).copy_(drawn(2, 5, width))

    def function(x):
        return F.linear(F.gelu(F.linear(x.contiguous(), first, bias)), second)

    graph, errors = lowered(function, x, kernels)

    assert max(errors) < 0.04
    kinds = [type(node.target) for node in graph.nodes]
    assert (kinds.count(RowRounding), kinds.count(Elementwise)) == (4, 1)


@pytest.mark.parametrize("shift", [0, 2])
def test_windows_heads_and_norms_take_no_pass_of_their_own(kernels, shift):
    inner, outer, bias, weight = drawn(192, 64) / 12, drawn(64, 64) / 8, drawn(2, 9, 9), drawn(64)

    def function(x):
        h = F.layer_norm(x, [64], weight, weight).roll((-shift, -shift), (1, 2))
        windows = h.view(2, 2, 3, 2, 3, 64).transpose(2, 3).reshape(8, 9, 64)
        query, key, value = F.linear(windows, inner).view(8, 9, 3, 2, 32).permute(2, 0, 3, 1, 4)
        mixed = ((query * 0.2) @ key.mT + bias).softmax(-1) @ value
        h = F.linear(mixed.transpose(1, 2).flatten(2), outer).view(2, 2, 2, 3, 3, 64)
        return x + h.transpose(2, 3).reshape(x.shape).roll((shift, shift), (1, 2))

    graph, errors = lowered(function, drawn(2, 6, 6, 64), kernels)

    assert max(errors) < 0.04
    kinds = [type(node.target) for node in graph.nodes]
    # Query, key, value, softmax and the sum; back, the heads, softmax and the sum.
    assert (kinds.count(RowRounding), kinds.count(Elementwise)) == (4, 8)
    assert not {node.target for node in graph.nodes} & {*COPIES, torch.ops.aten.stack.default}


def test_a_norm_is_rounded_for_the_convolution_that_reads_it(kernels):
    weight = drawn(32, 64, 2, 2) / 16

    def function(x):
        return F.conv2d(F.layer_norm(x, [64]).permute(0, 3, 1, 2), weight, stride=2)

    graph, errors = lowered(function, drawn(2, 4, 6, 64) * drawn(2, 1, 1, 1), kernels)

    assert max(errors) < 0.04
    assert [type(node.target) for node in graph.nodes].count(Elementwise) == 1  # the way back


@pytest.mark.parametrize("stride", [1, 2])
def test_a_residual_block_takes_no_pass_between_its_convolutions(kernels, stride):
    first, second, shortcut = (
        drawn(40, 40, 3, 3) / 19,
        drawn(40, 40, 2, 2) / 13,
        drawn(40, 40, 1, 1),
    )

    def function(x):
        h = F.conv2d(F.pad(x, (0, 1, 0, 1)), first, shortcut[0].flatten(), stride, 1).relu()
        return F.conv2d(h, second) + F.conv2d(x, shortcut / 6, stride=stride)

    graph, errors = lowered(function, drawn(2, 40, 6, 8), kernels)

    assert max(errors) < 0.12
    kinds = [type(node.target) for node in graph.nodes]
    assert kinds.count(RowRounding) + kinds.count(ImageRounding) == 6
    assert kinds.count(Elementwise) <= 4


@pytest.mark.skipif(not paths._cpu_has_bf16(), reason="needs a CPU with bfloat16")
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "side", "stride"),
    [(288, 384, 1, 35, 2), (256, 384, 1, 28, 1), (128, 128, 32, 14, 1), (64, 64, 64, 14, 2)],
)
def test_layers_stay_off_onednns_slow_ways(inputs, outputs, groups, side, stride, capfd):
    weight = drawn(outputs, inputs // groups, 3, 3).bfloat16()
    x = drawn(2, inputs, side, side).to(torch.bfloat16, memory_format=torch.channels_last)
    with one_thread():
        graph, errors = lowered(
            lambda x: F.conv2d(x, weight, None, stride, 0, 1, groups), x, Int8()
        )
        capfd.readouterr()
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            Program(graph)(x)

    assert max(errors) < 0.04
    calls = [line for line in capfd.readouterr().out.splitlines() if ",exec," in line]
    assert calls
    assert not [call for call in calls if re.search("gemm:|ref:|reorder.*src:s8", call)]


def test_rows_that_are_rounded_and_read_again_are_kept(kernels):
    weight, bias = drawn(40, 40, 1, 1) / 6, drawn(40)

    def pixels(x):
        h = x * x + 1
        h = F.conv2d(h, weight, bias).tanh() + h
        return F.conv2d(h, weight) * F.conv2d(h, weight.flip(0), bias).relu() + h

    def tokens(x):
        h = x.permute(0, 2, 3, 1) * 2
        out = F.linear(h, weight.flatten(1), bias)
        return F.linear(out.flatten(1, 2).flip(1) + 1, weight.flatten(1)).view_as(h) * out + h

    for function in (pixels, tokens):
        assert max(lowered(function, drawn(2, 40, 3, 5), kernels)[1]) < 0.06


def test_a_product_that_is_written_to_through_a_view_stays_right(kernels):
    weight = drawn(40, 40) / 6

    def function(x):
        h = F.linear(x * 2, weight)
        h[:, 0] *= 3
        return F.linear(h, weight)

    assert max(lowered(function, drawn(2, 5, 40), kernels)[1]) < 0.04


def test_branches_that_read_a_tensor_alike_round_it_once(kernels):
    x, weights = drawn(2, 32, 4, 4), drawn(4, 32, 32, 1, 3)
    wide = [(weights[0], 0), (weights[1], (0, 1)), (weights[2], (0, 1))]
    branches = [*wide, (weights[3, ..., :1], 0), (weights[3, ..., 1:2], 0)]

    def function(x):
        x = x.relu()
        return torch.cat([F.conv2d(x, weight, padding=pad) for weight, pad in branches], 3)

    graph = trace(lambda x: [function(x)], x.clone())
    rewrite(graph)
    lower(graph, kernels, kernels)

    # One for each padding. Without VNNI, the 1 × 1 layers take rows.
    count = sum(isinstance(node.target, ImageRounding | RowRounding) for node in graph.nodes)
    assert count == (3 if isinstance(kernels, NarrowInt8) else 2)
    assert worst_row(Program(graph)(x)[0], function(x), 1) < 0.05
