import numpy as np
import pytest
import torch
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from lpaa.bench import quality
from lpaa.bench.rates import Outcome, rates
from lpaa.bench.report.tables import rate_cell
from lpaa.bench.statistics import binomial_tail, holm, mean_rate, paired_difference


def test_each_denominator_has_its_own_name():
    # Five of eight turn wrong. Of two that were wrong, one turns right and one moves.
    clean, adversarial = np.array([0] * 8 + [1, 1]), np.array([1] * 5 + [0] * 4 + [2])

    found = rates([Outcome.of(clean, adversarial, np.zeros(10, int), None)], labelled=True)

    assert (found["success_all"], found["success"], found["prediction_changed"]) == (
        0.6,
        0.625,
        0.7,
    )
    assert (found["fooled"], found["clean_correct"]) == (5, 8)


def test_a_means_interval_is_that_of_resampling_images():
    generator = np.random.default_rng(0)
    fooled = generator.random(300) + 0.5 * generator.random((3, 300)) > 0.7
    counted = generator.random((3, 300)) > 0.1

    def mean(images):
        return ((fooled & counted)[:, images].sum(1) / counted[:, images].sum(1)).mean()

    resampled = [mean(generator.integers(300, size=300)) for _ in range(4000)]
    assert mean_rate(fooled, counted)[1] == pytest.approx(
        np.quantile(resampled, [0.025, 0.975]), abs=0.004
    )


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (6, 0), (12, 5), (62, 42), (90, 65)])
def test_on_one_target_the_paired_test_is_mcnemars(wins, losses):
    first = np.array([[True] * wins + [False] * losses + [True] * 20])
    second = np.array([[False] * wins + [True] * losses + [True] * 20])

    found = paired_difference(first, second, np.ones_like(first))

    assert found.mean == pytest.approx((wins - losses) / first.size)
    assert found.p == pytest.approx(
        stats.binomtest(wins, wins + losses).pvalue if wins else 1, abs=0.005
    )
    tripled = paired_difference(first[[0] * 3], second[[0] * 3], np.ones_like(first[[0] * 3]))
    assert tripled.p == pytest.approx(found.p)


@pytest.mark.parametrize(("images", "wins", "losses"), [(20, 0.1, 0), (100, 0.03, 0.01)])
def test_a_paired_interval_covers_the_truth_when_few_images_differ(images, wins, losses):
    draws, everything = (
        np.random.default_rng(0).random((100, 1, images)),
        np.ones((1, images), bool),
    )

    found = [paired_difference(u < wins, u > 1 - losses, everything).interval for u in draws]

    assert sum(low <= wins - losses <= high for low, high in found) >= 95


def test_the_counts_of_several_targets_have_their_own_denominator():
    outcome = Outcome.of(np.zeros(4, int), np.array([0, 1, 1, 1]), None, None)

    found = rates([outcome, outcome], labelled=False)

    assert rate_cell(found | {"rate": 0.75, "bounds": (0, 1)}).counts == "6 of 8"


def test_holm_and_the_binomial_tail():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert binomial_tail(3, 10, 0.2) == pytest.approx(stats.binom.sf(2, 10, 0.2))


def test_ssim_and_psnr_are_scikit_images():
    generator = np.random.default_rng(0)
    clean = (generator.random((3, 30, 40)).cumsum(2) * 6).astype(np.uint8)
    noisy = clean + generator.integers(16, size=clean.shape, dtype=np.uint8)

    largest, _, mean_square, ssim = quality.measured(
        torch.from_numpy(clean), torch.from_numpy(noisy)
    )

    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    assert ssim == pytest.approx(structural_similarity(clean, noisy, **options), abs=2e-4)
    assert (largest, quality.psnr(mean_square)) == pytest.approx(
        (15, peak_signal_noise_ratio(clean, noisy))
    )
