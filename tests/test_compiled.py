"""The compiled CPU loops against PyTorch's own operations."""

import gc
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lpaa.engine import paths
from lpaa.engine.attention import UnfusedAttention
from lpaa.engine.concatenation import GrowingConcatenation
from lpaa.engine.elementwise import Elementwise
from lpaa.engine.formulas import FORMULAS, ROUGH_FORMULAS
from lpaa.engine.jit import kernel
from lpaa.engine.lower import lower
from lpaa.engine.onednn import OneDNN
from lpaa.engine.program import Program
from lpaa.engine.rewrite import rewrite
from lpaa.engine.trace import trace

pytestmark = pytest.mark.skipif(not paths.is_x86(), reason="the loops are compiled for x86")
aten = torch.ops.aten
widths = st.integers(2, 100)


def compare(function, *inputs, replaces=(), **tolerance):
    """Check the result and its gradients on inputs that the trace did not see."""

    def both_passes(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        with GrowingConcatenation():
            result = function(*leaves)
        return result, *torch.autograd.grad(
            result, leaves, (result.detach().nan_to_num() + 1).cos()
        )

    graph = trace(both_passes, *map(torch.rand_like, inputs))
    assert {node.target for node in graph.nodes} >= set(replaces)
    rewrite(graph)
    lower(graph, OneDNN(), OneDNN())
    assert not {node.target for node in graph.nodes} & set(replaces)

    before = [each.clone() for each in inputs]
    found = Program(graph)(*inputs)
    tolerance = {"atol": 2e-5, "rtol": 1e-5} | tolerance
    torch.testing.assert_close(found, list(both_passes(*inputs)), equal_nan=True, **tolerance)
    torch.testing.assert_close(list(inputs), before, equal_nan=True, atol=0, rtol=0)


def lowered(function, x):
    """The operations of its forward pass."""
    graph = trace(lambda x: [function(x)], x)
    rewrite(graph)
    lower(graph, OneDNN(), OneDNN())
    return [node.target for node in graph.nodes if node.op == "call_function"]


def drawn(*shape):
    """By NumPy, so that a traced function may draw its constants."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))


@kernel
def copy(count, out, x):
    for at in count.lanes():
        out[at] = x[at]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@given(st.integers(0, 100))
def test_a_row_is_rounded_as_pytorch_does_and_nothing_past_it_is_written(dtype, count):
    # Halves, and bfloat16's ties above 128.
    x, out = torch.arange(100) * 2.5, torch.full((140,), 7, dtype=dtype)

    copy(count, out, x)

    assert (
        out[:count].tolist()
        == (x.round() if dtype == torch.uint8 else x)[:count].to(dtype).tolist()
    )
    assert out[count:].eq(7).all()


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (F.relu, aten.threshold_backward.default),
        (F.gelu, aten.gelu_backward.default),
        (F.silu, aten.silu_backward.default),
        (torch.sigmoid, aten.sigmoid.default),
        (lambda x: x * (1.702 * x).sigmoid(), aten.sigmoid_backward.default),
        (F.leaky_relu, aten.leaky_relu_backward.default),
        (lambda x: F.leaky_relu(x * 1, 0.2, inplace=True), aten.leaky_relu.default),
        (F.relu6, aten.hardtanh_backward.default),
        (F.hardtanh, aten.hardtanh.default),
        (F.hardswish, aten.hardswish_backward.default),
        (lambda x: F.hardswish(x * 1, inplace=True), aten.hardswish.default),
    ],
)
def test_activations_match_over_their_whole_range(function, operation):
    extremes = torch.tensor(
        [0, 1, -1, 3, -3, 6, 1e-30, 87.5, -87.5, 100, -100, 1e15, -1e15, math.nan]
    )

    compare(function, torch.cat([torch.linspace(-9, 9, 1001), extremes]), replaces=[operation])


def test_gelus_tanh_form_is_its_own_formula():
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([0, 100, -100, 1e9, -1e9, math.nan])])

    compare(lambda x: F.gelu(x, approximate="tanh"), x, replaces=[aten.gelu_backward.default])


@given(st.permutations(range(4)), st.permutations(range(4)), st.sets(st.integers(0, 3)), widths)
def test_operands_may_have_any_layout_and_broadcast(first, second, broadcast, width):
    shape = 2, 3, width, 5
    narrow = [1 if axis in broadcast else size for axis, size in enumerate(shape)]
    x = torch.empty_permuted(shape, first).copy_(drawn(*shape))
    y = torch.empty_permuted(narrow, second).copy_(drawn(*narrow) + 0.1)

    def function(x, y):
        return ((x * 2 - y).relu() / (y * y + 1) + x)[:, 1:, ::2] * 0.5

    compare(function, x, y, replaces=[aten.relu.default, aten.sub.Tensor], atol=1e-3)


def test_a_constant_is_not_mistaken_for_an_operand():
    compare(lambda x, y: x * y + 1.0, drawn(9), drawn(9) + 2)
    compare(lambda x, y: x * 1.0 + y, drawn(9), drawn(9) + 2)


def test_only_a_tensor_that_nothing_else_reads_is_written_over():
    def function(x):
        h, g = x.sin(), x.cos()
        return ((h + 1).tanh() + (g.flatten() * 2).tanh().view_as(h)) * h * g

    compare(function, drawn(4, 9))


def test_bfloat16_is_rounded_once_for_a_whole_term():
    x, y = drawn(2, 77).bfloat16()
    term = Elementwise((lambda a, b: a * b + a, None, None), x.shape, x.dtype)

    assert torch.equal(term(x, y), (x.double() * y + x).bfloat16())


@pytest.mark.parametrize(
    "name", [name for name in FORMULAS if FORMULAS[name] is not ROUGH_FORMULAS[name]], ids=str
)
def test_rough_formulas_are_right_to_a_thousandth(name):
    operation, form = (name[0], {"approximate": name[1]}) if type(name) is tuple else (name, {})
    huge = 1e9 if form else 1e15  # the tanh form cubes it
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-100, 100, -huge, huge, math.nan])])
    inputs = [torch.ones_like(x), x] if "backward" in str(operation) else [x]

    found = Elementwise((ROUGH_FORMULAS[name], *[None] * len(inputs)), x.shape, x.dtype)(*inputs)

    expected = operation(*inputs, **form)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, equal_nan=True)


@given(widths)
def test_softmax_takes_masked_and_large_scores(width):
    x = drawn(3, 2, width) * torch.tensor([1, 30, 1]).view(3, 1, 1) - 200
    x[2, :, 0] = -math.inf
    replaced = aten._softmax.default, aten._softmax_backward_data.default

    compare(lambda x: x.softmax(-1), x, replaces=replaced)
    compare(lambda x: x.mT.softmax(2) + x.softmax(1).mT, x[:2])


@given(st.integers(3, 100), st.booleans(), st.booleans())
def test_layer_norm_matches_with_and_without_weights(width, has_weight, has_bias):
    weight, bias = drawn(2, width)
    settings = [width], weight if has_weight else None, bias if has_bias else None
    replaced = aten.native_layer_norm.default, aten.native_layer_norm_backward.default
    x = drawn(width, 2, 3).permute(1, 2, 0) + 3

    compare(lambda x: F.layer_norm(x, *settings), x, replaces=replaced, atol=1e-4)


def test_layer_norms_that_the_loops_do_not_cover_are_left_alone():
    compare(lambda x: F.layer_norm(x, [3, 8]), drawn(2, 3, 8))
    compare(lambda x, weight: F.layer_norm(x, [8], weight), drawn(3, 8), drawn(8))


@given(st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.integers(1, 40))
def test_max_pooling_sends_a_tied_gradient_where_pytorch_does(window, stride, pad, ceil, channels):
    x = (drawn(2, channels, 9, 6) * 2).round()

    def function(x):
        return F.max_pool2d(x, (window, 3), (stride, 2), pad, ceil_mode=ceil)

    compare(function, x, replaces=[aten.max_pool2d_with_indices.default])


@given(st.integers(0, 2), st.integers(0, 2), st.booleans(), st.booleans())
def test_a_centred_average_is_its_own_gradient(top, left, ceil, counts_padding):
    def function(x):
        return F.avg_pool2d(x, (2 * top + 1, 2 * left + 1), 1, (top, left), ceil, counts_padding)

    compare(function, drawn(2, 3, 6, 5), replaces=[aten.avg_pool2d_backward.default])


@pytest.mark.parametrize("settings", [(3, 2, 1), (3, 1, 0), (2, 1, 1), (3, 1, 1, False, True, 2)])
def test_other_averages_keep_their_gradient(settings):
    compare(lambda x: F.avg_pool2d(x, *settings), drawn(2, 3, 6, 5))


@given(st.sampled_from([1, 2, 6]), st.sampled_from([6, 42]), st.booleans(), st.booleans())
def test_group_norm_matches_in_either_layout(groups, channels, is_weighted, is_channels_last):
    settings = drawn(2, channels) if is_weighted else ()
    replaced = aten.native_group_norm.default, aten.native_group_norm_backward.default
    layout = torch.channels_last if is_channels_last else torch.contiguous_format

    def function(x):
        return F.group_norm(x, groups, *settings).relu()

    x = (drawn(2, channels, 7, 9) * 3 + 5).contiguous(memory_format=layout)
    compare(function, x, replaces=replaced)


@given(st.sampled_from([1, 2, 6]), st.booleans())
def test_group_norm_of_large_images(groups, is_weighted):
    settings = (drawn(6), drawn(6).flip(0)) if is_weighted else ()

    def function(x):
        return F.group_norm(x, groups, *settings)

    x = (drawn(2, 6, 32, 33) * 3 + 5).contiguous(memory_format=torch.channels_last)
    compare(function, x, replaces=[aten.native_group_norm_backward.default])


def test_group_norms_that_the_loops_do_not_cover_are_left_alone():
    compare(lambda x: F.group_norm(x, 2), drawn(2, 8, 5))
    compare(lambda x, weight: F.group_norm(x, 2, weight), drawn(2, 8, 3, 5), drawn(8))


@given(
    st.permutations(range(4)),
    st.sets(st.sampled_from([0, 2, -1]), min_size=1),
    st.sampled_from([torch.sum, torch.mean]),
    st.booleans(),
    st.sampled_from([8, 33, 64]),
)
def test_sums_across_rows_match_in_any_layout(layout, over, reduce, keeps, width):
    def function(x):
        kept = x.sin()
        return reduce(x * kept + 1, [*over], keeps) * reduce(kept, [*over], keeps) / 100

    shape = 2, width, 3, 5
    x = torch.empty_permuted(shape, layout).copy_(drawn(*shape))
    replaced = [aten.sum.dim_IntList if reduce is torch.sum else aten.mean.dim]
    compare(function, x, replaces=replaced if layout[-1] == 1 else [], atol=1e-4)


def test_a_mean_over_a_flat_image_takes_one_pass_and_does_not_drift():
    x = torch.full((1, 8, 224, 224), 0.1).contiguous(memory_format=torch.channels_last)

    (mean,) = lowered(lambda x: (x * 3).mean((2, 3)), x)

    torch.testing.assert_close(mean(x), torch.full((1, 8), 0.3), atol=0, rtol=5e-6)


def test_a_batch_norm_of_vectors_is_folded_or_fused():
    weight, (mean, scale, shift) = drawn(9, 9), drawn(3, 9)

    def normed(x):
        return F.batch_norm(x, mean, mean.exp(), scale, shift)

    replaced = aten.native_batch_norm.default, aten.native_batch_norm_backward.default
    compare(lambda x: normed(F.linear(normed(x).relu(), weight)), drawn(9, 9), replaces=replaced)
    compare(lambda x: F.linear(normed(x @ weight).relu(), weight), drawn(9, 9), replaces=replaced)
    assert len(lowered(lambda x: normed(x @ weight), drawn(9, 9))) == 1


def test_max_pooling_keeps_a_nan():
    x = drawn(1, 2, 4, 4)
    x[0, 0, 0, 0] = x[0, 1, 1, 1] = math.nan

    compare(lambda x: F.max_pool2d(x, 2), x, replaces=[aten.max_pool2d_with_indices.default])


@pytest.mark.parametrize("branches", [False, True])
def test_growing_concatenations_share_memory_unless_they_branch(branches):
    def function(x):
        first = torch.cat([x, x.sin()], 1)
        second = torch.cat([first, (first + 1).cos()], 1)
        other = torch.cat([first, first.tanh()], 1) if branches else second
        return torch.cat([second, (second * other).sin()], 1) * 2 + second.sum(1, keepdim=True)

    compare(function, drawn(2, 3, 4, 5), replaces=[] if branches else [aten.cat.default])


def test_code_that_relies_on_strides_gets_those_of_the_trace():
    def windows(x):
        pooled = F.max_pool2d(x, 2)
        first = torch.cat([x, x.sin()], 1)
        second = torch.cat([first, first.cos()], 1)
        views = (each[1:].as_strided((3, 4), (5, 1)) for each in (pooled, first))
        return sum(views) + second.sum()

    def writes(x):
        pooled = F.max_pool2d(x, 2).sin()
        pooled.view(2, -1)[:, :5] *= 2
        return pooled

    compare(windows, drawn(2, 3, 6, 6), atol=1e-3)
    compare(writes, drawn(2, 3, 6, 6))


def test_a_kernel_can_be_collected_as_after_a_modules_reload():
    counts = torch.zeros(5)
    for _ in range(3):

        @kernel
        def count(size, x):
            for at in size.lanes():
                x[at] = x[at] + 1

        count(5, counts)
        count.cycle = count
        del count
        gc.collect()

    assert counts.tolist() == [3] * 5


@pytest.mark.parametrize("order", [(2, 0, 3, 1, 4), (2, 3, 0, 1, 4), (-3, 0, 3, 1, -1)])
@pytest.mark.parametrize("tokens", [3, 33])
def test_attentions_gradients_are_stacked_without_a_copy(order, tokens):
    def attention(x):
        query, key, value = x.unflatten(2, (3, 4, 5)).permute(order)
        return (query @ key.mT).softmax(-1) @ value

    compare(attention, drawn(2, tokens, 60), replaces=[aten.stack.default], atol=1e-4)


@pytest.mark.parametrize("tokens", [2, 32, 33])
def test_attentions_factors_are_copied_by_whole_rows(tokens):
    def attention(x):
        query, key, value = x.unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return (((query * 0.2) @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2)

    compare(attention, drawn(3, tokens, 192), replaces=[aten.clone.default], atol=1e-4)


@given(st.permutations(range(4)), st.permutations(range(4)), st.sampled_from([1, 3, 32]))
def test_copies_and_stacks_may_have_any_layout(layout, order, width):
    def function(x):
        copied = (x * 2).permute(order).contiguous()
        stacked = torch.stack([x[0], x[1].sin()]).permute(order).contiguous()
        return copied.flatten() * stacked.flatten()

    shape = 2, 32, 3, width
    compare(function, torch.empty_permuted(shape, layout).copy_(drawn(*shape)), atol=1e-4)


@given(st.sampled_from([2, 4, 31]), st.booleans(), st.permutations(range(4)))
def test_a_layer_across_heads_needs_no_transposed_copy(outputs, has_bias, layout):
    weight, bias = drawn(outputs, 4), drawn(outputs) if has_bias else None

    def function(x):
        return F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2).sin()

    x = torch.empty_permuted((2, 4, 5, 7), layout).copy_(drawn(2, 4, 5, 7))
    compare(function, x)
    assert aten.clone.default not in lowered(function, x.contiguous())


@st.composite
def chains(draw):
    """Formulas and moves in any order, from a tensor of 2 × 4 × 3 × 64."""
    axes = st.integers(-4, 3)
    shapes = st.permutations([2, 4, 3, 64]) | st.sampled_from(
        [(2, 4, 6, 32), (8, 1, 2, 96), (1, 6, 4, 64), (4, 32, 4, 3), (2, 4, 4, 48), (2, 16, 3, 16)]
    )

    def step(function, *settings):
        return st.tuples(st.just(function), *settings)

    steps = st.one_of(
        step(torch.permute, st.permutations(range(4)) | st.just((-3, 0, 2, -1))),
        step(torch.transpose, axes, axes),
        step(torch.reshape, shapes),
        step(torch.roll, st.integers(-2, 2), axes | st.just(())),
        step(torch.Tensor.contiguous),
        step(torch.clone),
        step(lambda x, axis: torch.stack([e * 2 for e in x.unbind(axis)], axis), st.integers(0, 1)),
        step(lambda x, axis: x.select(axis, -1).unsqueeze(axis).sigmoid() + x, axes),
        step(lambda x, axis: x * x.mean(axis, keepdim=True).cos(), axes),
        step(lambda x, axis: x + x.roll(1, axis), axes),
        step(lambda x: x + drawn(x.shape[-1])),
        step(lambda x: x * 0.5 + x.sin()),
        step(lambda x: x.softmax(-1) * 9),
        step(lambda x: F.layer_norm(x, x.shape[-1:], drawn(x.shape[-1]), eps=0.5)),
    )
    return draw(st.lists(steps, min_size=2, max_size=7))


@given(chains(), st.permutations(range(4)))
def test_formulas_read_through_any_moves(chain, layout):
    def function(x):
        x = x.sin()
        for operation, *settings in chain:
            x = operation(x, *settings)
        return x * 1.5

    x = torch.empty_permuted((2, 4, 3, 64), layout).copy_(drawn(2, 4, 3, 64))
    compare(function, x, atol=1e-3, rtol=1e-3)


@given(st.integers(-3, 2), st.lists(st.integers(-3, 2), min_size=2, max_size=4))
def test_selections_gradients_are_stacked_if_each_place_has_one(axis, places):
    def function(x):
        return sum(x.select(axis, at).sin() * (count + 1) for count, at in enumerate(places))

    is_whole = sorted(at % 3 for at in places) == [0, 1, 2]
    compare(function, drawn(3, 3, 3), replaces=[aten.select_backward.default] * is_whole)


def test_selections_along_two_axes_are_not_stacked():
    compare(lambda x: x[0].sin() * x[:, 1].cos(), drawn(2, 2, 40))


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 0, 1)])
def test_a_linear_layer_on_a_transposed_input_is_one_product(order):
    x = drawn(2, 5, 33)
    weight, bias = drawn(7, x.shape[order[2]]), drawn(7)

    def function(x):
        hidden = x.sin()
        return (hidden.permute(order) @ weight.T + bias).relu().sum() + hidden * 2

    compare(function, x, replaces=[aten.bmm.default], atol=2e-3)


@given(st.integers(30, 40), st.integers(30, 70), st.integers(1, 40), st.booleans())
def test_a_linear_layer_takes_its_sum_and_relu(rows, inputs, outputs, is_transposed):
    def function(x, shortcut):
        return (F.linear(x, drawn(outputs, inputs), drawn(outputs)) + shortcut).relu()

    x, shortcut = drawn(rows, inputs), drawn(rows, outputs)
    operands = (each.T.contiguous().T if is_transposed else each for each in (x, shortcut))
    compare(function, *operands, replaces=[aten.relu.default], atol=1e-3)


@pytest.mark.parametrize(("tokens", "is_fused"), [(512, False), (513, True)])
def test_attention_stays_fused_among_many_tokens(tokens, is_fused):
    with UnfusedAttention():
        graph = trace(lambda x: [F.scaled_dot_product_attention(x, x, x)], drawn(1, 1, tokens, 8))

    assert any(node.target is aten.bmm.default for node in graph.nodes) != is_fused


def test_fused_attention_takes_rows_that_were_dense_only_in_the_trace():
    def function(x):
        tokens = x + drawn(1, 1, 16, 40).mT  # a pass follows its last operand's layout
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    compare(function, drawn(1, 1, 40, 16), atol=1e-3)


@pytest.mark.parametrize("is_additive", [False, True])
def test_unfused_attention_gives_zeros_to_a_token_that_attends_to_none(is_additive):
    x, mask = drawn(2, 3, 5, 8).requires_grad_(), torch.ones(5, 5).tril(-1).bool()
    mask = drawn(5, 5).where(mask, -math.inf) if is_additive else mask
    expected = F.scaled_dot_product_attention(x, x, x, mask)

    with UnfusedAttention():
        found = F.scaled_dot_product_attention(x, x, x, mask)
        rough = F.scaled_dot_product_attention(*[x.bfloat16()] * 3, mask)

    assert not found[:, :, 0].any()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(e, x, x.detach()) for e in (found, expected)))
    torch.testing.assert_close(rough.float(), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_that_is_read_twice_is_not_written_over(dtype):
    weights = drawn(8, 8).to(dtype).expand(2, 8, 8)

    def function(x):
        y = x.bmm(weights)
        doubled = y * 2
        return y.bmm(weights.mT) + doubled.cos()

    compare(function, drawn(2, 5, 8).to(dtype), atol=1e-3)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("bias", [drawn(40, 2)[:, 1], drawn(1).expand(40)])
def test_a_bias_may_have_any_stride(bias, rows):
    compare(lambda x: F.linear(x, drawn(40, 32), bias), drawn(rows, 32), atol=1e-3)


def test_a_batch_of_different_constant_matrices_stays_a_batch():
    compare(lambda x: x.bmm(drawn(3, 4, 5)), drawn(3, 2, 4))


def test_moves_are_planned_for_the_strides_that_come():
    def function(x):
        pooled = F.max_pool2d(x, 1)  # comes channels-last, unlike the trace's
        return (pooled * 2).roll(1, 2).transpose(1, 2).contiguous().sigmoid()

    compare(function, drawn(2, 3, 4, 64), replaces=[aten.roll.default])


@pytest.mark.parametrize("shape", [(6, 4, 4), (2, 3, 4, 4), (6, 2, 8), (4, 6, 4)])
@pytest.mark.parametrize("axes", [(-1, -2), (0, -1), (1, 2)])
def test_a_product_may_be_read_transposed_in_any_shape(shape, axes):
    compare(lambda x: x.bmm(x.sin()).view(shape).transpose(*axes) * 2, drawn(6, 4, 4), atol=1e-4)
