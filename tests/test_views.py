"""Each batched view against the same transformation done plainly, one image at a time."""

import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import scipy
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from helpers import EPS, first_step, gradient, small_batch, small_net
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lpaa
from lpaa.attacks import l2t
from lpaa.attacks.keys import Keys
from lpaa.attacks.pool import Partners
from lpaa.attacks.step import Draw
from lpaa.attacks.views import basic, bsr, chains, decowa, geometry, kernels, operators, sia

MODEL = small_net()
N, H, W = 14, 21, 27
X, Y = small_batch(N, (3, H, W))
KEYS = Keys.for_images(0, range(N), X)
STEP = first_step(lpaa.MIFGSM(), MODEL, X, Y)
DRAW = Draw(KEYS, KEYS.at("shared"), np.arange(N) % 7, np.arange(N), STEP)


def check(view, plain, atol=1e-9):
    """`plain(image, keys, number)` gets one (1, C, H, W) image. Values and gradients must agree."""
    points = X.clone().requires_grad_()
    expected = torch.cat([plain(points[i : i + 1], KEYS[i : i + 1], i) for i in range(N)])
    found = view(points, DRAW)
    outer = small_batch(N, (3, H, W), seed=1)[0]

    assert_close(found, expected, atol=atol, rtol=0)
    assert_close(
        *(torch.autograd.grad(y, points, outer) for y in (found, expected)), atol=atol, rtol=0
    )


def with_setting(family, setting):
    return lambda points, draw: operators.apply_each(
        points, draw, [(family, setting)] * len(points)
    )


def resize(image, size):
    return F.interpolate(image, size, mode="bilinear")


def resize_pad(image, keys, ratio):
    _, size, top, left = keys.uniform(4)[0].tolist()
    canvas = int(ratio * H), int(ratio * W)
    height, width = H + int(size * (canvas[0] - H)), W + int(size * (canvas[1] - W))
    top, left = int(top * (canvas[0] - height)), int(left * (canvas[1] - width))
    padding = left, canvas[1] - width - left, top, canvas[0] - height - top
    return resize(F.pad(resize(image, (height, width)), padding), (H, W))


def rotate(image, degrees, mode="bilinear", fill=None):
    return TF.rotate(image, degrees, TF.InterpolationMode(mode), fill=fill)


def dct(side):
    return torch.from_numpy(scipy.fft.dct(np.eye(side), norm="ortho", axis=0))


def test_a_gpus_dense_resampling_equals_a_cpus():
    generator = torch.Generator().manual_seed(0)
    taps = [
        (torch.randint(side, shape, generator=generator), torch.rand(shape, generator=generator))
        for side in (H, W)
        for shape in [(N, side, 2, 2)]
    ]
    taps = [(at, weights.double()) for at, weights in taps]
    dense = kernels.separable(X, *(geometry._matrices(*each) for each in taps))

    assert_close(geometry.resample(X, *taps), dense)


def with_gradient(function, points, *others):
    result = function(leaf := points.clone().requires_grad_(), *others)
    outer = small_batch(len(result), result.shape[1:], seed=1)[0].to(result)
    return result, *torch.autograd.grad(result, leaf, outer)


sides = st.integers(1, 40)


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
@given(st.integers(1, 4), sides, sides, st.sampled_from([1, 1.2, 7]))
def test_the_cpus_bilinear_gradient_is_pytorchs(padding, channels, height, width, reach):
    points = small_batch(2, (channels, height, width), dtype=torch.float32)[0]
    grid = (small_batch(2, (width, 33, 2), dtype=torch.float32)[0] * 2 - 1) * reach

    with patch("torch.get_num_threads", lambda: 1):
        found = with_gradient(kernels.bilinear, points, grid, padding)

    expected = with_gradient(F.grid_sample, points, grid, "bilinear", padding, False)
    assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
@pytest.mark.parametrize("place", [math.nan, math.inf, -math.inf, 1e30])
def test_a_wild_grid_writes_to_its_own_image_only(place, padding):
    grid = torch.zeros(3, H, W, 2)
    tame = with_gradient(kernels.bilinear, X[:3].float(), grid, padding)[1]
    grid[1] = place

    assert torch.equal(
        with_gradient(kernels.bilinear, X[:3].float(), grid, padding)[1][::2], tame[::2]
    )


def test_the_cpus_separable_product_is_the_plain_one():
    rows, columns = dct(H), dct(W)

    found = with_gradient(kernels.separable, X.float(), rows.float(), columns.float())

    expected = with_gradient(lambda points: rows @ points @ columns.T, X)
    assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


def test_a_spectrum_one_pixel_tall_has_a_gradient():
    jitter = with_setting(operators.jitter_spectrum, 0)
    draw = replace(DRAW, keys=replace(KEYS, dtype=torch.float32))

    found = with_gradient(jitter, X[:, :, :1].float(), draw)

    assert_close(
        found, with_gradient(jitter, X[:, :, :1], DRAW), atol=1e-4, rtol=0, check_dtype=False
    )


def test_dim():
    check(
        basic.ResizePad(ratio=1.3),
        lambda image, keys, _: resize_pad(image, keys, 1.3) if keys.uniform() < 0.5 else image,
    )


def test_ssm_takes_the_gradient_at_its_view():
    def plain(image, keys, _):
        noisy = (image.detach() + 16 / 255 * keys.at("noise").normal(3, H, W)).numpy()
        factors = 1 + 0.5 * keys.at("factors").symmetric(3, H, W).numpy()
        view = scipy.fft.idctn(scipy.fft.dctn(noisy, axes=(2, 3)) * factors, axes=(2, 3))
        return image + (torch.from_numpy(view) - image).detach()

    check(basic.Spectrum(), plain)


def sia_block(block, op, amount, noise, kept):
    height, width = block.shape[2:]
    rows, columns = (dct(side)[: side - int(0.4 * side)] for side in (height, width))
    small = int(0.8 * height) + 1, int(0.8 * width) + 1
    return [
        block.roll(int(amount * height), 2),
        block.roll(int(amount * width), 3),
        block.flip(2),
        block.flip(3),
        block.rot90(2, (2, 3)),
        block * amount,
        (block + noise).clamp(0, 1),
        resize(resize(block, small), (height, width)),
        rows.T @ (rows @ block @ columns.T) @ columns,
        block * kept / 0.9,
    ][op]


@pytest.mark.parametrize("form", [sia.gathered, sia.block_by_block])
@pytest.mark.parametrize("count", [7, 10])
def test_sia(count, form, monkeypatch):
    monkeypatch.setattr(sia, "gathered", form)
    used = set()

    def plain(image, keys, _):
        y, x = (
            [0, *sorted(1 + keys.at(name).permutation(side - 1)[0, :2]), side]
            for name, side in (("rows", H), ("columns", W))
        )
        op, amount = (
            keys.at("operator").integers(count, 3, 3)[0],
            keys.at("amount").uniform(3, 3)[0],
        )
        kept = keys.at("channels").uniform(3, 3, 3)[..., None, None] >= 0.1
        noise, result = EPS * keys.at("noise").symmetric(3, H, W), torch.empty_like(image)
        for i, j in np.ndindex(3, 3):
            at = ..., slice(y[i], y[i + 1]), slice(x[j], x[j + 1])
            result[at] = sia_block(image[at], op[i, j], amount[i, j], noise[at], kept[:, :, i, j])
            used.add(op[i, j])
        return result

    check(sia.BlockOperators(operators=count), plain)
    assert used == set(range(count))


def test_bsr_strips_equal_torchattack(monkeypatch):
    torchattack = pytest.importorskip("torchattack")
    peer = torchattack.BSR(MODEL, device="cpu")

    def plain(image, keys, _):
        cuts = [keys.at("strips")]
        order = cuts[0].at("order").permutation(3)[0]
        cuts += [keys.at("pieces").each(np.array([strip])) for strip in order]
        weights = (1 + each.at("weights").uniform(3)[0].numpy() for each in cuts)
        axes = [1, 0] if keys.at("axis").integers(2) else [0, 1]
        orders = iter([axes, *(each.at("order").permutation(3)[0] for each in cuts)])
        # We transpose for upright strips, which mirrors their angles.
        angles = iter(
            ((-24 if axes[0] else 24) * keys.at("angles").symmetric(3)[0, order]).tolist()
        )

        def shuffle(items):
            items[:] = [items[position] for position in next(orders)]

        monkeypatch.setattr("numpy.random.uniform", lambda *_, **__: next(weights))
        monkeypatch.setattr("random.shuffle", shuffle)
        monkeypatch.setattr(
            "torchvision.transforms.RandomRotation.get_params", lambda *_: next(angles)
        )
        return peer._bsr_shuffle(image)

    check(bsr.ShuffleRotate(), plain)


def lengths(keys, side, pieces):
    weights = keys.at("weights").uniform(pieces)[0]
    rounded = (weights / weights.sum() * side).round().long()
    rounded[rounded.argmax()] += side - rounded.sum()
    return rounded.tolist(), keys.at("order").permutation(pieces)[0]


def test_bsr_blocks():
    def plain(image, keys, _):
        (heights, down), (widths, across) = lengths(keys.at(2), H, 2), lengths(keys.at(3), W, 2)
        chances = (keys.at("angles").symmetric(2, 2)[0].numpy() + 1) / 2
        angles = np.degrees(scipy.stats.truncnorm.ppf(chances, -2, 2, scale=0.2))
        blocks = [strip.split(widths, 3) for strip in image.split(heights, 2)]

        def turned(i, j):
            return (
                rotate(blocks[i][j], angles[i, j], fill=0) if blocks[i][j].numel() else blocks[i][j]
            )

        return torch.cat([torch.cat([turned(i, j) for j in across], 3) for i in down], 2)

    check(bsr.ShuffleRotate(form="blocks"), plain)


def test_decowa():
    ticks = torch.linspace(-1, 1, 3, dtype=torch.float64)
    controls = torch.tensor([[x, y] for y in ticks for x in ticks])
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, s, dtype=X.dtype) for s in (H, W)), indexing="ij")

    def terms(points):
        squares = torch.cdist(points, controls) ** 2
        return torch.cat([squares * torch.log(squares + 1e-9), points**0 / 2, points], 1)

    def warp(image, xi):
        targets = controls + (torch.arange(9) == 4)[:, None] * xi
        affine = terms(controls)[:, 10:]
        system = torch.cat([terms(controls)[:, [*range(9), 10, 11, 12]], F.pad(affine.T, (0, 3))])
        fit = torch.linalg.solve(system, F.pad(targets, (0, 0, 0, 3)))
        grid = terms(torch.stack([x, y], 2).view(-1, 2))[:, [*range(9), 10, 11, 12]] @ fit
        return F.grid_sample(image, grid.view(1, H, W, 2), align_corners=False)

    def plain(image, keys, i):
        xi = keys.symmetric(2)
        return warp(image, xi - 5 * gradient(MODEL, xi, Y[i : i + 1], lambda xi: warp(image, xi)))

    check(decowa.Warp(warp_rate=5), plain, atol=1e-7)


def flips_and_rolls(image, keys):
    rolls = [image.roll(int(keys.integers(image.shape[axis])[0]), axis) for axis in (2, 3)]
    return [image.flip(2), image.flip(3), *rolls]


def test_mumodig_weights_the_gradient_in_the_transformed_frame():
    def transform(image, keys, copy):
        turned, padded = (
            rotate(image, 45 * keys.symmetric().item()),
            resize_pad(image, keys, 245 / 224),
        )
        choices = [*flips_and_rolls(image, keys), turned, *[padded] * 5]
        return choices[keys.at("operator").integers(10)[0]] if copy else image

    found = STEP.evaluate(X, DRAW.image, lambda points: chains.IntegratedPaths()(points, DRAW))

    for i in range(N):
        image, keys = X[i : i + 1].clone().requires_grad_(), KEYS[i : i + 1]
        u = transform(image, keys, DRAW.copy[i])
        low, high = u.detach().amin((2, 3), True), u.detach().amax((2, 3), True)
        threshold = low + keys.at("threshold").uniform(3, 1, 1) * (high - low)
        b = torch.where(u < threshold, low, threshold)
        loss = F.cross_entropy(MODEL(b + 0.65 * (u - b)), Y[i : i + 1])
        assert_close(found.gradient[i : i + 1], (u - b) * torch.autograd.grad(loss, image)[0])


def ops_chain(image, keys, shared, copy):
    length = 2 + shared.permutation(93)[0, copy] // 31
    for link in range(length):
        own = keys.at(link)
        image = [
            image,
            *flips_and_rolls(image, own),
            *(rotate(image, a, "nearest") for a in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
            *(image / divisor for divisor in range(2, 9)),
            *(resize_pad(image, own, ratio / 10) for ratio in range(11, 30, 2)),
        ][keys.at("operator", link).integers(31)[0]]
    return image


def test_ops():
    x, y = X[:1], Y[:1]
    step = first_step(attack := lpaa.OPS(n=3, copies=8), MODEL, x, y, delta=0.01)

    gradients = [gradient(MODEL, x + 0.01, y)]
    for sample, number in enumerate(KEYS[:1].at("noises").permutation(18)[0, :3]):
        radius = [0.5, 1, 1.5, 2, 2.5, 3][number // 3] * EPS
        noise = radius * KEYS[:1].at("noise pool").each(number[None]).symmetric(3, H, W)
        probe = KEYS[:1].at("NoisePool").each(np.array([sample]))
        for copy in range(8):
            draws = probe.at("view").each(np.array([copy])).at(0), probe.at(0), copy
            gradients.append(
                gradient(MODEL, x + 0.01 + noise, y, lambda p, d=draws: ops_chain(p, *d))
            )

    assert_close(attack.estimator(step), torch.stack(gradients).mean(0))


def shuffled_strips(image, keys, pieces):
    first, second = (3, 2) if keys.at("axis").integers(2) else (2, 3)

    def pieces_of(tensor, keys, axis):
        sizes, order = lengths(keys, tensor.shape[axis], pieces)
        return [(number, tensor.split(sizes, axis)[number]) for number in order]

    strips = [
        torch.cat([p for _, p in pieces_of(strip, keys.at("pieces").each(n[None]), second)], second)
        for n, strip in pieces_of(image, keys.at("strips"), first)
    ]
    return torch.cat(strips, first)


def blanked(image, keys, cells):
    (row, column), mask = keys.integers(cells, 2)[0], torch.ones_like(image)
    y, x = ([round(i * side / cells) for i in range(cells + 1)] for side in (H, W))
    mask[..., y[row] : y[row + 1], x[column] : x[column + 1]] = 0
    return image * mask


def cropped(image, keys, share):
    height, width = int(share * H), int(share * W)
    return resize(TF.crop(image, (H - height) // 2, (W - width) // 2, height, width), (H, W))


def jittered(image, keys, spread):
    spectrum = dct(H) @ (image + EPS * keys.at("noise").normal(3, H, W)) @ dct(W).T
    return dct(H).T @ (spectrum * (1 + spread * keys.at("factors").symmetric(3, H, W))) @ dct(W)


@pytest.mark.parametrize(
    ("family", "setting", "plain"),
    [
        (bsr.shuffle_strips, 5, shuffled_strips),
        (l2t.blank_cell, 4, blanked),
        (l2t.crop_centre, 0.46, cropped),
        (l2t.drop_elements, 0.3, lambda image, keys, rate: image * (keys.uniform(3, H, W) >= rate)),
        (operators.jitter_spectrum, 0.3, jittered),
        (operators.rotate_nearest, 37.5, lambda image, _, angle: rotate(image, angle, "nearest")),
        *[
            (l2t.shift_diagonally, o, lambda image, _, o: TF.affine(image, 0, [o, o], 1, [0]))
            for o in (0.4, 0.7)
        ],
    ],
)
def test_l2ts_operators(family, setting, plain):
    check(with_setting(family, setting), lambda image, keys, _: plain(image, keys, setting))


def test_l2t_weighs_chains_equally_learns_from_their_losses_and_counts_every_copy():
    pool = lpaa.Pool(small_batch(6, (3, H, W), seed=3)[0])
    step = first_step(attack := lpaa.L2T(), MODEL, X[:2], Y[:2])
    partners = Partners(pool, pool.allowed(5, ["0", "1"], None))
    step = replace(step, chunk=replace(step.chunk, partners=partners))
    step.state.memory["scores"] = (scores := KEYS[:2].normal(98)).clone()

    def copies(operator, inputs, link, image):
        family, settings = l2t.OPERATORS[operator]
        for point, keys in inputs:
            for copy, setting in enumerate(settings):
                own = keys.at(link).each(number := np.array([copy]))
                draw = Draw(own, keys.at(link), number, np.array([image]), step)
                yield with_setting(family, setting)(point, draw), own

    direction, count = attack.estimator(step), 0

    for i in range(2):
        point, theta = X[i : i + 1].clone().requires_grad_(), scores[i].clone().requires_grad_()
        pi, lots, losses, gains = theta.softmax(0), KEYS.at("operators").uniform(3, 2)[i], [], []
        for chain, (a, b) in enumerate((lots[..., None] >= pi.cumsum(0)).sum(2)):
            start = [(point, KEYS.at("chains")[i : i + 1].each(np.array([chain])))]
            views = torch.cat([view for view, _ in copies(b, copies(a, start, 0, i), 1, i)])
            losses.append(F.cross_entropy(MODEL(views), Y[i].expand(len(views))))
            gains.append(pi[a] * pi[b] * losses[-1].item())
            count += len(views)
        assert_close(direction[i], torch.autograd.grad(sum(losses) / 3, point)[0][0])
        learned = step.state.memory["scores"][i] - scores[i]
        assert_close(
            learned, 0.01 * torch.autograd.grad(sum(gains) / 3, theta)[0], atol=1e-14, rtol=0
        )
    assert step.chunk.engine.gradients == count
    assert (len(l2t.OPERATORS), l2t.COPIES.sum()) == (
        98,
        1 + 50 + 55 + 10 + 100 + 90 + 35 + 50 + 135,
    )


def test_normal_draws_have_the_normal_distribution():
    draws = KEYS.normal(5000).flatten().numpy()

    assert scipy.stats.kstest(draws, "norm").statistic < 1.63 / math.sqrt(len(draws))
