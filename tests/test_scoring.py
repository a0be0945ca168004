import numpy as np
import pytest
import torch
from helpers import small_classifier
from PIL import Image
from torch import nn

import lpaa
from lpaa.bench.statistics import mean_rate, wilson


class ReadsFirstPixel(nn.Module):
    """Its class is the level of the first pixel, in the channel given."""

    def __init__(self, channel):
        super().__init__()
        self.register_buffer("channel", torch.tensor(channel))

    def forward(self, images):
        return -(images[:, self.channel, 0, :1] * 255 - torch.arange(5)).abs()


def staged_run(data, out, **settings):
    """Four images of class 0, wanted as class 1, whose saved files say what each model sees."""
    rows = "".join(f"p{number}.png,0,1\n" for number in range(4))
    (data / "labels.csv").write_text(f"filename,label,targeted_label\n{rows}")
    images = lpaa.load_data(data, label_base=0)
    lpaa.run_attack(lpaa.MIFGSM(**settings), small_classifier(), images, out)
    seen = {"clean": [(0, 0), (0, 0), (0, 0), (3, 0)], "images": [(1, 0), (2, 0), (0, 0), (3, 1)]}
    for folder, colours in seen.items():
        for number, colour in enumerate(colours):
            Image.new("RGB", (16, 16), (*colour, 0)).save(out / folder / f"p{number}.png")
    return out


def test_rates_come_from_the_saved_files_and_leave_out_the_white_box(data, tmp_path):
    targets = [ReadsFirstPixel(0), ReadsFirstPixel(1), small_classifier()]

    table = lpaa.score(staged_run(data, tmp_path / "run"), targets)

    assert table["white_box"].tolist() == [False, False, True]
    assert table["clean_accuracy"][:2].tolist() == [3 / 4, 1]
    assert table["success"][:2].tolist() == [2 / 3, 1 / 4]
    assert table["success_all"][:2].tolist() == [3 / 4, 1 / 4]
    assert table.attrs["mean_black_box"] == pytest.approx((2 / 3 + 1 / 4) / 2)
    assert (table.attrs["max_change"], table.attrs["gradients_per_image"]) == (2, 10)


def test_targeted_success_means_the_wanted_class(data, tmp_path):
    table = lpaa.score(staged_run(data, tmp_path / "run", targeted=True), ReadsFirstPixel(0))

    assert table["success"].tolist() == [1 / 3]


def test_wilson_matches_published_values():
    # Newcombe (1998), Statistics in Medicine 17, 857.
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_targets_that_fail_together_do_not_narrow_the_interval():
    fooled = np.random.default_rng(0).random((4, 400)) < 0.5
    counted = np.ones_like(fooled)

    _, independent = mean_rate(fooled, counted)
    _, identical = mean_rate(fooled[[0, 0, 0, 0]], counted)

    # 2 * 1.96 * sqrt(0.25 / n), with n = 1,600 and 400
    assert np.ptp(independent) == pytest.approx(0.049, rel=0.1)
    assert np.ptp(identical) == pytest.approx(0.098, rel=0.1)
