"""What every attack promises."""

import copy
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import GPUS, first_step, small_batch, small_net, small_transformer
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lpaa
from lpaa.attacks.recipes import REGISTRY
from lpaa.attacks.settings import settings_of
from lpaa.data.images import to_levels
from lpaa.engine.surrogate import Evaluation

MODEL = small_net()
JOINED = "dim+lpa+pi dim+tim+sim admix+lpa+pi pgn+pi gra+lpa+pi mef+sim ops+dim pgn+decowa l2t+pi"
GUIDED = [name for name in REGISTRY if name != "noise"]
NAMES = [
    *GUIDED,
    *JOINED.split(),
    "lpaa+soft+affine",
    "vni+mumodig",
    "anda+lpa+pi",
    "pna+patchout",
    "sgm+tgr",
]


def model_for(name):
    needs_blocks = {"sgm", "pna", "tgr"} & {*name.split("+")}
    return small_transformer() if needs_blocks else MODEL


def quick(name, shape=(3, 12, 12), **settings):
    fewer = {"steps": 3, "n": 3, "copies": 4, "gmi_steps": 2, "lpapi_steps": 2, "lpapi_n": 2}
    fewer["pool"] = small_batch(6, shape, seed=9)[0]
    known = [*settings_of(usual := lpaa.get_attack(name)), *["pool"] * usual.partners_needed]
    return lpaa.get_attack(name, **{k: v for k, v in fewer.items() if k in known} | settings)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("targeted", "norm", "eps"), [(False, "linf", 0.06), (True, "linf", 0.06), (False, "l2", 1.5)]
)
def test_budget_direction_and_cost_on_oblong_images(name, targeted, norm, eps):
    (images, labels), model = small_batch(4, (3, 14, 22)), model_for(name)
    attack = quick(name, (3, 14, 22), targeted=targeted, norm=norm, eps=eps)

    result = attack.run(model, images, labels)

    # L2T's is a mean. The test of its formula counts exactly.
    assert result.gradients_per_image == pytest.approx(attack.cost, rel=0.3 * ("l2t" in name))
    lengths = (result.images - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert eps / 8 < lengths.min() <= lengths.max() <= eps + 1e-12
    assert 0 <= result.images.min() <= result.images.max() <= 1
    before, after = (F.cross_entropy(model(each), labels) for each in (images, result.images))
    assert after < before if targeted else after > before


@pytest.mark.parametrize("name", NAMES)
def test_an_image_does_not_depend_on_batch_size_order_or_neighbours(name):
    images, labels = small_batch(4)
    attack, model = quick(name), model_for(name)

    together = attack(model, images, labels, ids=list("abcd"))
    apart = attack(model, images[[3, 1]], labels[[3, 1]], ids=["d", "b"], batch_size=1)

    assert_close(apart, together[[3, 1]], atol=1e-12, rtol=0)


@given(st.permutations(range(5)), st.integers(1, 5), st.integers(1, 12), st.integers(0, 99))
def test_any_subset_in_any_order_gives_the_same_images(order, count, batch_size, seed):
    images, labels = small_batch(5, seed=seed)
    attack, chosen = quick("dim+lpa+pi", seed=seed), order[:count]

    subset = attack(MODEL, images[chosen], labels[chosen], ids=chosen, batch_size=batch_size)

    assert_close(subset, attack(MODEL, images, labels)[chosen], atol=1e-12, rtol=0)


@given(st.floats(1, 64), st.floats(0.001, 0.5), st.booleans(), st.integers(0, 99))
def test_the_budget_holds_in_float32_and_in_eight_bits(levels, alpha, keep_init, seed):
    images, labels = small_batch(2, seed=seed, dtype=torch.float32)
    clean = (images * 255).byte()
    attack = quick("lpaa", eps=levels / 255, alpha=alpha, keep_init=keep_init, seed=seed)

    found = attack(small_net(dtype=torch.float32), clean / 255, labels)

    assert (found - clean / 255).abs().max() <= attack.eps + 1e-7
    assert 0 <= found.min() <= found.max() <= 1
    assert (to_levels(found, clean, attack.eps).int() - clean).abs().max() <= levels + 1e-4


@given(st.floats(0.01, 3), st.integers(0, 99))
def test_an_l2_budget_holds_in_eight_bits_and_is_used(eps, seed):
    images, labels = small_batch(2, seed=seed, dtype=torch.float32)
    clean = (images * 255).byte()
    found = lpaa.MIFGSM(norm="l2", eps=eps)(small_net(dtype=torch.float32), clean / 255, labels)

    saved = (to_levels(found, clean, eps, "l2").double() - clean).flatten(1).norm(dim=1) / 255

    assert saved.max() <= eps
    assert_close(
        saved, (found - clean / 255).flatten(1).norm(dim=1).double(), atol=0.004, rtol=0.02
    )


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_takes_the_same_first_step(name, device):
    (images, labels), attack = small_batch(3, dtype=torch.float32), quick(name, steps=1)
    model = copy.deepcopy(model_for(name)).float()
    here = attack(model, images, labels, precision="fp32")

    there = attack(model.to(device), images, labels, precision="fused")

    assert ((there - here).abs() < 1e-5).float().mean() > 0.9


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_default_device_changes_nothing(name):
    (images, labels), attack, model = small_batch(3), quick(name, steps=1), model_for(name)
    expected = attack(model, images, labels)

    with torch.device("meta"):
        found = attack(model, images, labels.tolist())

    assert found.equal(expected)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in NAMES if "l2t" not in name])  # it reads losses
def test_no_step_waits_for_the_gpu(name):
    images, labels = (each.cuda() for each in small_batch(3, dtype=torch.float32))
    model = copy.deepcopy(model_for(name)).float().cuda()

    def waits(steps):
        attack = quick(name, steps=steps)
        attack(model, images, labels, precision="fused")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                attack(model, images, labels, precision="fused")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    assert waits(3) == waits(1) > 0


@pytest.mark.parametrize("name", [name for name in NAMES if "l2t" not in name])
def test_a_gpus_steps_neither_read_their_tensors_nor_mix_in_the_hosts(name, monkeypatch):
    """Without a GPU: the meta device takes its branches, and refuses both."""
    attack, (images, labels) = quick(name, steps=1), (each.to("meta") for each in small_batch(3))
    chunk = first_step(attack, MODEL, images, labels).chunk
    monkeypatch.setattr(chunk.engine, "evaluate", lambda x, _: Evaluation(x.sum((1, 2, 3)), x + 1))

    delta, *_ = attack._climb(replace(chunk, partners=attack._partners(None, ["a", "b", "c"])))

    assert (delta.device, delta.shape) == (images.device, images.shape)


def test_the_seed_changes_the_result():
    first, second = (quick("lpaa", seed=seed)(MODEL, *small_batch()) for seed in (0, 1))

    assert not torch.equal(first, second)


@pytest.mark.parametrize("precision", ["fp32", "fused", "bf16", "int8"])
def test_the_callers_model_tensors_and_generators_are_untouched(precision):
    model = small_net(dtype=torch.float32).train()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    images, labels = small_batch(dtype=torch.float32)
    images.requires_grad_()

    def snapshot():
        return copy.deepcopy([
            model.state_dict(), images.detach(), labels, model[0].weight.grad,
            [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()],
            [module.training for module in model.modules()],
            torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()[1],
            torch.get_num_threads(), torch.is_grad_enabled(), images.grad is None,
        ])  # fmt: skip

    before = snapshot()
    found = quick("dim+lpa+pi")(model, images, labels, precision=precision)

    assert_close(snapshot(), before, atol=0, rtol=0)
    assert not found.requires_grad


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_mode_changes_nothing(mode, precision):
    def run():
        batch = small_batch(dtype=torch.float32)
        return quick("dim")(small_net(dtype=torch.float32), *batch, precision=precision)

    with mode():
        inside = run()

    assert torch.equal(inside, run())


def test_noise_fills_the_budget_with_no_gradient():
    images = torch.full((2, 3, 40, 40), 0.5, dtype=torch.float64)

    result = lpaa.get_attack("noise", eps=0.25).run(MODEL, images, [0, 1])

    assert result.gradients_per_image == 0
    assert result.images.unique().tolist() == [0.25, 0.75]
    assert result.images.mean() == pytest.approx(0.5, abs=0.01)
