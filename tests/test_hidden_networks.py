"""Networks that a model calls, though PyTorch does not count them among its modules."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, engine_for, gradient, small_batch, small_net
from timm.layers import DropPath
from torch import nn
from torch.testing import assert_close
from torchvision.ops import StochasticDepth as Depth

import lpaa
from lpaa.bench.predict import logits_for
from lpaa.models.identity import describe

X, Y = small_batch(4, dtype=torch.float32)
PIXELS = (255 * X).byte()


def net(seed=0):
    return small_net(seed, torch.float32)


class Keeping(nn.Module):
    def __init__(self, holder, find=lambda holder: holder[0]):
        super().__init__()
        self.holder, self.find = holder, find

    def forward(self, x):
        return self.find(self.holder)(x)


class Listing(nn.Module):
    def __init__(self, *networks):
        super().__init__()
        self.networks = list(networks)

    def forward(self, x):
        return self.networks[0](x)


def knowing_its_owner(network):
    model = Listing(network)
    network.owners = [model]
    network.register_forward_hook(lambda *_: None)
    return model


def by_a_hook(network):
    model = nn.Identity()
    model.others = [network]
    model.register_forward_hook(lambda module, _, x: module.others[0](x))
    return model


HIDINGS = {
    "list": Listing,
    "list in a list": lambda network: nn.Sequential(Listing(Listing(network))),
    "dict": lambda network: Keeping({0: network}),
    "object": lambda network: Keeping(SimpleNamespace(net=network), lambda holder: holder.net),
    "cycle": knowing_its_owner,
    "hook": by_a_hook,
}


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("hide", HIDINGS.values(), ids=HIDINGS)
def test_it_runs_in_eval_mode_and_is_left_as_it_was(hide, precision):
    network = net().train()
    model, before = hide(network).eval(), copy.deepcopy(network.state_dict())
    engine = engine_for(model, precision=precision)

    assert_close(engine.evaluate(X, Y).gradient, gradient(net().eval(), X, Y))
    assert_close(logits_for(model, PIXELS), net().eval()(PIXELS / 255))
    assert engine.precision == precision
    assert all(each.training for each in network.modules())
    assert_close(network.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fused"])
def test_its_hook_reaches_the_model_that_runs(precision):
    class Tapping(Listing):
        def __init__(self):
            super().__init__(net().eval())
            self.seen = {}
            self.networks[0][2].register_forward_hook(lambda _, __, x: self.seen.update(early=x))

        def forward(self, x):
            return super().forward(x) * self.seen["early"].mean((1, 2, 3))[:, None]

    found = engine_for(Tapping(), precision=precision).evaluate(X, Y).gradient

    assert_close(found, gradient(Tapping(), X, Y))


@pytest.mark.parametrize("hide", HIDINGS.values(), ids=HIDINGS)
def test_its_weights_tell_models_apart(hide):
    assert describe(hide(net()))["weights_sha256"] == describe(net())["weights_sha256"]
    assert describe(hide(net(1)))["weights_sha256"] != describe(net())["weights_sha256"]


def test_a_functions_listed_network_is_loaded_like_any_other(tmp_path):
    file = tmp_path / "nets.py"
    file.write_text(
        "from test_hidden_networks import Listing, net\n"
        "def make(): return Listing(net().train().half())\n"
    )

    model = lpaa.load_model(f"{file}:make")

    assert_close(model(X), net().half().float().eval()(X))
    assert not model(X).requires_grad


def test_one_out_of_reach_is_refused_before_it_learns():
    network = net().train()
    model = Keeping(None, lambda _: network)

    with pytest.raises(lpaa.InputError, match=r"Call eval\(\) on that network"):
        lpaa.FGSM()(model, X, Y)

    assert torch.equal(network[1].running_var, net()[1].running_var)
    network.eval()
    assert torch.equal(lpaa.FGSM()(model, X, Y), lpaa.FGSM()(net(), X, Y))


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), DropPath(0.5), Depth(0.5, "row")]
)
def test_one_out_of_reach_is_refused_while_it_drops(layer):
    network = nn.Sequential(layer.train(), net())
    model = Keeping(None, lambda _: network)

    with pytest.raises(lpaa.InputError, match=r"Call eval\(\) on that network"):
        lpaa.FGSM()(model, X, Y)

    network.eval()
    assert torch.equal(lpaa.FGSM()(model, X, Y), lpaa.FGSM()(net(), X, Y))


@pytest.mark.parametrize(
    "drop", [nn.Dropout(0), lambda x: nn.Dropout(1e-9)(x), lambda x: nn.functional.dropout(x, 1e-9)]
)
def test_dropout_that_no_switch_would_change_is_let_be(drop):
    network = net()
    model = Keeping(None, lambda _: lambda x: network(drop(x)))

    assert torch.equal(lpaa.FGSM()(model, X, Y), lpaa.FGSM()(net(), X, Y))


@pytest.mark.parametrize(
    "other", [weakref.proxy, lambda _: net().to("meta"), lambda _: nn.LazyLinear(3)]
)
def test_a_proxy_or_a_template_is_let_be(other):
    model = Listing(net())
    model.networks.append(other(model))
    engine = engine_for(model)

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert engine.precision == "fused"


def test_an_instance_norm_by_batch_norms_function_is_not_refused():
    def normalised(x):
        planes = x.reshape(1, -1, *x.shape[2:])
        statistics = torch.zeros(planes.shape[1]), torch.ones(planes.shape[1])
        return F.batch_norm(planes, *statistics, training=True).view_as(x)

    engine = engine_for(nn.Sequential(Apply(normalised), net()), precision="fp32")

    expected = gradient(lambda x: net()(F.instance_norm(x)), X, Y)
    assert_close(engine.evaluate(X, Y).gradient, expected)
