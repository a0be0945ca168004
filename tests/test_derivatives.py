"""Changed backward passes against models whose blocks are rewritten by hand."""

import copy

import pytest
import timm
import torch
import torchvision
from helpers import (
    gradient,
    seeded,
    small_batch,
    small_net,
    small_transformer,
    with_random_statistics,
)
from torch.testing import assert_close

import lpaa
from lpaa.engine.engine import Engine


def changed_gradient(name, model, images, labels, precision="auto"):
    objective = lpaa.get_attack(name).objective
    engine = Engine(model, objective, images.shape[1:], workload=0, precision=precision)
    found = engine.evaluate(images, labels).gradient
    assert precision in ("auto", engine.precision)
    return found


def scale_gradient_of(module, factor):
    module.register_forward_hook(lambda _, __, out: factor * out + (1 - factor) * out.detach())


def resnet():
    return timm.create_model(
        "resnet18", num_classes=5, layers=(2, 11, 2, 1), channels=(8, 16, 24, 32)
    )


def torchvision_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 2, 1, 1], 5)


@pytest.mark.parametrize("build", [resnet, torchvision_resnet])
def test_sgm_scales_all_residual_branches_but_each_stages_first(build):
    with seeded(0):
        model = with_random_statistics(build()).double()
    by_hand, batch = copy.deepcopy(model), small_batch(2, (3, 32, 32))
    for stage in (by_hand.layer1, by_hand.layer2, by_hand.layer3, by_hand.layer4):
        for block in stage[1:]:
            scale_gradient_of(block.bn2, 0.2)

    assert_close(changed_gradient("sgm", model, *batch), gradient(by_hand, *batch))
    assert_close(
        changed_gradient("sgm", model.float(), batch[0].float(), batch[1], "fused"),
        gradient(by_hand, *batch).float(),
        atol=1e-6,
        rtol=1e-3,
    )


def test_sgm_scales_dense_layers_and_not_transitions():
    with seeded(0):
        model = timm.create_model("densenet121", num_classes=5, block_config=(3, 2))
        model = with_random_statistics(model).double()
    by_hand, batch = copy.deepcopy(model), small_batch(2, (3, 32, 32))
    for module in by_hand.modules():
        if type(module).__name__ == "DenseLayer":
            scale_gradient_of(module, 0.5)

    assert_close(changed_gradient("sgm", model, *batch), gradient(by_hand, *batch))


def unfused(model):
    model = copy.deepcopy(model)
    for block in model.blocks:
        block.attn.fused_attn = False
    return model


@pytest.mark.parametrize("prepare", [unfused, lambda model: model], ids=["unfused", "fused"])
def test_pna_holds_attention_constant(prepare):
    model, batch = small_transformer(), small_batch()
    by_hand = unfused(model)
    for block in by_hand.blocks:
        block.attn.attn_drop.register_forward_hook(lambda _, __, out: out.detach())

    found = changed_gradient("pna", prepare(model), *batch)

    assert_close(found, gradient(by_hand, *batch))
    assert not torch.allclose(found, gradient(model, *batch))


@pytest.mark.parametrize("name", ["mifgsm", "pna"])
def test_attention_among_many_tokens_has_the_same_gradient(name):
    model, batch = small_transformer().float(), small_batch(1, (3, 48, 48), dtype=torch.float32)
    expected = changed_gradient(name, unfused(model), *batch)

    found = changed_gradient(name, model, *batch, "fused")

    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_pna_reaches_into_multihead_attention(need_weights, precision):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(12, 2, batch_first=True)
            self.is_by_hand = False

        def forward(self, images):
            tokens, attention = images.flatten(1, 2), self.attention
            mixed, weights = attention(tokens, tokens, tokens, need_weights=need_weights)
            if self.is_by_hand:
                _, weights = attention(tokens, tokens, tokens, average_attn_weights=False)
                values = (tokens @ attention.in_proj_weight[24:].T).unflatten(2, (2, 6))
                heads = torch.einsum("bhij,bjhc->bihc", weights.detach(), values)
                mixed = attention.out_proj(heads.flatten(2))
            return mixed[:, 0, :5]

    with seeded(0):
        model, batch = Model().eval(), small_batch(dtype=torch.float32)
    found, plain = changed_gradient("pna", model, *batch, precision), gradient(model, *batch)

    model.is_by_hand = True
    assert_close(found, gradient(model, *batch), rtol=1e-4, atol=1e-7)
    assert (found - plain).norm() > 0.1 * plain.norm()


def without_extreme_lines(slope):
    edited = 0.25 * slope
    for image, head in torch.cartesian_prod(*map(torch.arange, slope.shape[:2])):
        for extreme in (slope[image, head].argmax(), slope[image, head].argmin()):
            row, column = divmod(int(extreme), slope.shape[3])
            edited[image, head, row, :] = edited[image, head, :, column] = 0
    return edited


def without_extreme_tokens(slope, scale):
    edited = scale * slope
    for image, channel in torch.cartesian_prod(*map(torch.arange, slope.shape[::2])):
        tokens = slope[image, :, channel]
        edited[image, [int(tokens.argmax()), int(tokens.argmin())], channel] = 0
    return edited


def test_tgr():
    def edit(module, function):
        module.register_forward_hook(lambda _, __, out: out.register_hook(function) and None)

    model, batch = small_transformer(), small_batch()
    by_hand = unfused(model)
    for block in by_hand.blocks:
        edit(block.attn.attn_drop, without_extreme_lines)
        edit(block.attn.qkv, lambda slope: without_extreme_tokens(slope, 0.75))
        edit(block.mlp, lambda slope: without_extreme_tokens(slope, 0.5))

    assert_close(changed_gradient("tgr", model, *batch), gradient(by_hand, *batch))


@pytest.mark.parametrize("name", ["pna", "tgr", "sgm"])
def test_the_fast_path_takes_the_same_derivative(name):
    model, batch = small_transformer().float(), small_batch(dtype=torch.float32)

    exact, fused = (changed_gradient(name, model, *batch, path) for path in ("fp32", "fused"))

    assert (fused - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("name", ["sgm", "pna", "tgr"])
def test_a_model_with_nothing_to_change_is_refused(name, precision):
    model, batch = small_net(dtype=torch.float32), small_batch(dtype=torch.float32)

    with pytest.raises(lpaa.InputError, match="finds none"):
        lpaa.get_attack(name)(model, *batch, precision=precision)
