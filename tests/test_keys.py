import numpy as np
import pytest
import torch

from lpaa.attacks.keys import Keys

LIKE = torch.zeros(1)


def test_the_stream_is_splitmix64():
    keys = Keys(np.array([1234567]), LIKE.device, LIKE.dtype)

    words = keys._integers((3,), torch.int64).numpy().astype(np.uint64)

    # The reference implementation's first outputs for this seed.
    assert words.tolist() == [[6457827717110365317, 3203168211198807973, 9817491932198370423]]


def test_any_cpu_draws_the_same_numbers(monkeypatch):
    keys = Keys.for_images(3, range(4), LIKE)
    here = keys.uniform(100_001)

    monkeypatch.setattr("lpaa.attacks.keys.is_x86", lambda: False)
    assert torch.equal(keys.uniform(100_001), here)


def test_a_draw_depends_on_its_own_key_alone():
    together = Keys.for_images(0, ["a", "b", "c"], LIKE).at("step", 1).uniform(7)
    alone = Keys.for_images(0, ["c"], LIKE.double()).at("step", 1).uniform(7)

    assert torch.equal(together[2].double(), alone[0])


def test_seed_id_purpose_and_index_all_give_uncorrelated_draws():
    base = Keys.for_images(0, ["a"], LIKE)
    others = [Keys.for_images(1, ["a"], LIKE), Keys.for_images(0, ["b"], LIKE)]
    others += [base.at("x", 1), base.at("x", 2), base.each(np.array([0])), base.each(np.array([1]))]

    correlation = torch.cat([keys.uniform(40_000) for keys in (base, *others)]).corrcoef()

    assert (correlation - torch.eye(7)).abs().max() < 0.02


def test_uniform_fills_its_range_evenly():
    draws = Keys.for_images(0, [0], LIKE).uniform(100_000)

    assert 0 <= draws.min() <= draws.max() < 1
    assert draws.histc(10, 0, 1).tolist() == pytest.approx([10_000] * 10, rel=0.04)


@pytest.mark.parametrize(("probability", "slack"), [(0, 0), (0.05, 0.003), (0.5, 0.006), (1, 0)])
def test_bernoulli_has_its_probability(probability, slack):
    share = Keys.for_images(0, [0], LIKE).bernoulli(probability, 100_001).float().mean()

    assert share == pytest.approx(probability, abs=slack)


@pytest.mark.cuda
def test_a_gpu_draws_the_same_numbers():
    here, there = (Keys.for_images(3, range(4), like) for like in (LIKE, LIKE.cuda()))

    assert torch.equal(here.uniform(99), there.uniform(99).cpu())
    assert torch.equal(here.bernoulli(0.05, 99), there.bernoulli(0.05, 99).cpu())
