"""Every fast path against autograd on the model itself."""

import math

import pytest
import timm
import torch
import torchvision
from helpers import GPUS, gradient, seeded, small_batch, small_net, with_random_statistics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lpaa
from lpaa.engine import fast, int8, paths
from lpaa.engine.concatenation import GrowingConcatenation
from lpaa.engine.cuda import CuDNN
from lpaa.engine.engine import Engine
from lpaa.engine.layers import Layer
from lpaa.engine.lower import Kernels

DEVICES = ["cpu", *GPUS]
needs_x86 = pytest.mark.skipif(not paths.is_x86(), reason="integer kernels need an x86 CPU")
needs_vnni = pytest.mark.skipif(not paths._cpu_has_vnni(), reason="needs a CPU with VNNI")
ARCHITECTURES = {
    "resnet10t": {},
    "resnext50_32x4d": {"layers": (1, 1, 1, 1)},
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "mobilenetv3_small_050": {},
    "convnext_atto": {"ls_init_value": 0.5},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "depths": (2, 2), "num_heads": (3, 6)},
}


def architecture(name):
    with seeded(0):
        return with_random_statistics(timm.create_model(name, num_classes=5, **ARCHITECTURES[name]))


def errors(model, precision, shape=(3, 64, 64), objective=None, device="cpu"):
    """Each image's relative error on this path, which must be the one that ran."""
    images, labels = small_batch(3, shape, dtype=torch.float32)
    objective = objective or lpaa.Objective()
    exact = Engine(model, objective, images.shape[1:], workload=0).evaluate(images, labels)
    settings = {"workload": 0, "core_rows": 2, "precision": precision}
    engine = Engine(model.to(device), objective, images.shape[1:], **settings)
    with torch.no_grad():
        found = engine.evaluate(images.to(device), labels.to(device))
    assert engine.precision == precision
    torch.testing.assert_close(found.loss.cpu(), exact.loss, atol=0.1, rtol=0.05)
    difference = found.gradient.cpu() - exact.gradient
    return difference.flatten(1).norm(dim=1) / exact.gradient.flatten(1).norm(dim=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fused_differs_by_rounding_alone(name, device):
    found = errors(architecture(name), "fused", device=device)

    # A ReLU at its threshold may flip, and a GPU's float32 convolutions round to 10 bits.
    assert found.min() < (1e-5 if device == "cpu" else 0.1)
    assert found.max() < (0.02 if device == "cpu" else 0.2)


@needs_x86
@pytest.mark.parametrize(("precision", "limit"), [("fused", 1e-5), ("int8", 0.1)])
def test_multihead_attention_has_no_product_but_attentions_own(precision, limit, monkeypatch):
    with seeded(0):
        model = torchvision.models.VisionTransformer(64, 16, 2, 2, 64, 128, num_classes=5).eval()
        model.heads.head.weight.data.normal_()
    steps, build = [], fast.Program

    def noting(graph):
        steps.extend((str(node.target), len(node.all_input_nodes)) for node in graph.nodes)
        return build(graph)

    monkeypatch.setattr(fast, "Program", noting)

    assert errors(model, precision).max() < limit
    assert not any("scaled_dot" in name for name, _ in steps)
    # No weights among their factors.
    assert {inputs for name, inputs in steps if name == "aten.bmm.default"} == {2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224"])
def test_bf16_is_close(name, device):
    assert errors(architecture(name), "bf16", device=device).max() < 0.4


@needs_x86
@pytest.mark.parametrize(
    "name", ["resnet10t", "resnext50_32x4d", "convnext_atto", "vit_tiny_patch16_224"]
)
@pytest.mark.parametrize("vnni", [False, pytest.param(True, marks=needs_vnni)])
def test_integers_are_close(name, vnni, monkeypatch):
    monkeypatch.setattr(paths, "_cpu_has_vnni", lambda: vnni)

    assert 1e-3 < errors(architecture(name), "int8-backward").max() < 0.12
    assert 1e-3 < errors(architecture(name), "int8").max() < 0.5


@needs_x86
@pytest.mark.parametrize(
    ("shares", "taken"),
    [
        ([0.87, 0.86, 0.85], "int8"),
        ([0.84, 0.84, 0.83], "int8-late"),
        ([1, 1, 0.1, *[0.85] * 8, 0.1], "int8"),
        ([1, 1, 0.84, 1, 0.84, 0.84], "int8-late"),
        ([0.97, 0.94, 0.86, *[1] * 6, 0.7, 0.3, 0.8], "int8-late"),
        ([0.97, 0.94, 0.86, *[1] * 8, math.nan], "int8-late"),
        ([1, 1, math.nan], "int8-late"),
    ],
)
def test_int8_must_agree_alike_at_three_images_or_else_at_ten_of_twelve(shares, taken, monkeypatch):
    turns = [*torch.tensor(shares, dtype=torch.float64).split(3), torch.ones(3)]
    monkeypatch.setattr("lpaa.engine.check.agreement", lambda *_: turns.pop(0))
    model, batch = small_net(dtype=torch.float32), small_batch(dtype=torch.float32)

    assert lpaa.FGSM().run(model, *batch, precision="int8").precision == taken
    assert len(turns) == (taken == "int8")  # no image more or fewer; the last turn is int8-late's


@needs_x86
def test_late_integers_leave_the_first_layers_in_floats(capfd):
    with seeded(0):
        hidden = [nn.Sequential(nn.Conv2d(32, 32, 1), nn.Tanh()) for _ in range(10)]
        model = nn.Sequential(nn.Conv2d(3, 32, 1), *hidden, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images, labels = small_batch(1, (3, 8, 8), dtype=torch.float32)
    assert errors(model.eval(), "int8-late", images.shape[1:]).max() < 0.1
    engine = Engine(model, lpaa.Objective(), images.shape[1:], workload=0, precision="int8-late")
    engine.evaluate(images, labels)

    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        engine.evaluate(images, labels)

    # The first three layers have 67 / 323 of the multiplications, and the fourth passes 30%.
    calls = [line for line in capfd.readouterr().out.splitlines() if "exec,cpu,convolution" in line]
    assert ["src:u8" in call for call in calls[:11]] == [False] * 3 + [True] * 8


@pytest.mark.skipif(not paths._cpu_has_bf16(), reason="needs a CPU with bfloat16")
@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224"])
def test_bf16_with_integer_layers_is_close(name, monkeypatch):
    in_bf16, gains = errors(architecture(name), "bf16"), int8._gains
    monkeypatch.setattr(int8, "_gains", lambda layer, shape, _: gains(layer, shape, torch.float32))

    assert 0 < (errors(architecture(name), "bf16-int8") - in_bf16).abs().max() < 0.05
    assert in_bf16.mean() < errors(architecture(name), "int8-mixed").mean() < 0.5


@needs_vnni
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_without_bf16_instructions_floats_are_multiplied_in_float32(name, monkeypatch, capfd):
    monkeypatch.setattr(paths, "_cpu_has_bf16", lambda: False)
    model, (images, labels) = architecture(name), small_batch(1, (3, 64, 64), dtype=torch.float32)
    assert 1e-3 < errors(model, "int8-mixed").max() < 0.5
    settings = {"workload": 0, "core_rows": 2, "precision": "int8-mixed"}
    engine = Engine(model, lpaa.Objective(), images.shape[1:], **settings)

    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        engine.evaluate(images, labels)

    calls = [line for line in capfd.readouterr().out.splitlines() if ",exec," in line]
    assert any("src:u8" in call and "dst:bf16" in call for call in calls)
    assert not any("wei:bf16" in call for call in calls)


@needs_x86
@pytest.mark.parametrize(
    ("bf16", "vnni", "expected"),
    [
        (True, True, ["int8-mixed", "bf16-int8", "bf16", "fused"]),
        (False, True, ["int8-mixed", "int8-late", "int8-backward", "fused"]),
        (False, False, ["int8", "int8-late", "int8-backward", "fused"]),
    ],
)
def test_each_kind_of_cpu_tries_only_what_it_has_instructions_for(
    bf16, vnni, expected, monkeypatch
):
    monkeypatch.setattr(paths, "_cpu_has_bf16", lambda: bf16)
    monkeypatch.setattr(paths, "_cpu_has_vnni", lambda: vnni)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    tried = [paths.first_path("auto", torch.device("cpu"), torch.Size((3, 224, 224)), 100)]

    while path := paths.next_path(tried[-1]):
        tried.append(path)

    assert [path.name for path in tried] == expected


@pytest.mark.parametrize("written", [None, 0, 1])
def test_a_growing_concatenation_is_reused_unless_something_wrote_to_it(written):
    a, b, c = (torch.full((1, 1), v, requires_grad=True) + 0 for v in (1.0, 2.0, 3.0))

    with GrowingConcatenation():
        first = torch.cat([a, b], 1)
        if written is not None:
            (a, first)[written].neg_()
        second = torch.cat([a, b, c], dim=1)

    assert second.tolist() == [[-1 if written == 0 else 1, 2, 3]]
    assert len(second.grad_fn.next_functions) == (2 if written is None else 3)


@pytest.mark.parametrize(
    ("precision", "device", "limit"),
    [
        ("fused", "cpu", 1e-4),
        pytest.param("int8", "cpu", 0.35, marks=needs_x86),
        pytest.param("int8-mixed", "cpu", 0.25, marks=needs_vnni),
        pytest.param("bf16", "cuda", 0.15, marks=pytest.mark.cuda),
    ],
)
def test_fast_paths_take_a_changed_derivative(precision, device, limit):
    model, smooth = architecture("resnet10t"), lpaa.Objective(derivatives=(lpaa.SmoothReLU(),))
    images, labels = small_batch(2, (3, 64, 64), dtype=torch.float32)
    changed = Engine(model, smooth, images.shape[1:], workload=0).evaluate(images, labels).gradient

    assert (changed - gradient(model, images, labels)).norm() > 0.5 * changed.norm()
    assert errors(model, precision, objective=smooth, device=device).max() < limit


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)

    def forward(self, x):
        h = self.first(x)
        kept, doubled = h.relu(), h.relu()
        doubled = doubled + doubled
        return (self.second(kept * 0.3) * self.second(doubled).tanh()).mean((2, 3))


def test_a_repeated_relu_and_a_plain_factor_are_merged_without_harm():
    with seeded(0):
        assert errors(Twice().eval(), "fused", (3, 9, 9)).max() < 1e-5


class OwnShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 5, 3), nn.Conv2d(5, 5, 3, padding=1)

    def forward(self, x):
        h = self.first(x)
        return (self.second(h) + h).tanh().mean((2, 3))


def test_a_shortcut_that_is_also_the_layers_input_keeps_its_bias():
    with seeded(0):
        assert errors(OwnShortcut().eval(), "fused", (3, 9, 9)).max() < 1e-5


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(pairs, pairs, st.integers(0, 3), st.integers(1, 3), st.integers(9, 12))
def test_a_convolution_by_blocks_is_the_convolution(kernel, stride, padding, channels, side):
    with seeded(0):
        convolution = nn.Conv2d(
            channels, 5, (2 * kernel[0] + 1, kernel[1]), (stride[0] + 1, stride[1] + 1), padding
        )
        x = torch.randn(2, channels, side, 13)
    layer = Layer(convolution.weight, convolution.bias, convolution.stride, convolution.padding)

    torch.testing.assert_close(CuDNN().forward(layer, x.shape, x.dtype)(x), convolution(x))


@given(pairs, pairs, st.integers(0, 3), st.integers(1, 2), st.integers(1, 2), st.integers(9, 12))
def test_any_convolution_has_its_own_gradient(kernel, stride, padding, dilation, groups, side):
    with seeded(0):
        model = nn.Sequential(
            nn.Conv2d(3, 4, kernel, stride, padding, dilation),
            nn.Conv2d(4, 6, kernel, stride[::-1], padding + 2, dilation, groups),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
        )
        with_random_statistics(model)

    assert errors(model, "fused", (3, side, 11)).max() < 1e-4


@needs_x86
@pytest.mark.parametrize("precision", ["fused", "int8"])
def test_a_huge_head_takes_integers_even_with_a_row_for_each_image(precision, monkeypatch, capfd):
    monkeypatch.setattr(int8, "_CACHED_WEIGHTS", 5000)
    with seeded(0):
        head = nn.Conv2d(32, 128, (6, 5)), nn.Tanh(), nn.Flatten(), nn.Linear(128, 64)
        model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Tanh(), *head, nn.Linear(64, 32)).eval()
    images, labels = small_batch(1, (3, 8, 7), dtype=torch.float32)
    assert errors(model, precision, images.shape[1:]).max() < (0.05 if "int" in precision else 1e-5)
    engine = Engine(model, lpaa.Objective(), images.shape[1:], workload=0, precision=precision)
    engine.evaluate(images, labels)

    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        engine.evaluate(images, labels)

    lines = capfd.readouterr().out.splitlines()
    calls = ["src:u8" in line for line in lines if ",exec," in line and ",reorder," not in line]
    forward = [False, True, True, False]
    assert calls == ([*forward, False, True, True, True] if "int" in precision else [False] * 8)


class WritesThroughViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, images):
        images -= 0.5
        hidden = self.first(images)
        other = self.second(hidden.clone())
        hidden[:, :2] *= 3
        hidden += other
        return hidden.tanh().mean((2, 3)).repeat(1, 2)


def test_writes_in_place_and_through_views_survive_the_rewrite():
    with seeded(0):
        assert errors(WritesThroughViews(), "fused", (3, 8, 8)).max() < 1e-5


class ComputesItsGain(nn.Module):
    """As SwinV2 computes its position bias, with a ReLU in place."""

    def __init__(self, writes):
        super().__init__()
        self.layer, self.writes = nn.Conv2d(3, 5, 1), writes
        self.register_buffer("table", torch.tensor([-1, 0.5, 1, 1.5, 2]))

    def forward(self, images):
        gain = (self.table[:] if self.writes == "to a buffer" else self.table * 2).relu_()
        logits = self.layer(images).tanh().mean((2, 3)) + gain
        if self.writes == "after a use":
            gain += 0.01
        return logits * gain


@pytest.mark.parametrize(
    ("writes", "taken"),
    [("before any use", "fused"), ("after a use", "fp32"), ("to a buffer", "fp32")],
)
def test_a_constant_may_be_computed_in_place_until_it_is_used(writes, taken):
    with seeded(0):
        model, (images, labels) = ComputesItsGain(writes), small_batch(dtype=torch.float32)
    engine = Engine(model, lpaa.Objective(), images.shape[1:], workload=0, precision="fused")

    found = engine.evaluate(images, labels).gradient

    assert engine.precision == taken
    torch.testing.assert_close(found, gradient(model, images, labels), rtol=1e-4, atol=1e-8)


class Tiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.SiLU())

    def forward(self, images):
        tiles = torch.cat(images.chunk(2, dim=2))
        return self.layers(tiles).unflatten(0, (2, -1)).mean((0, 3, 4))


@needs_x86
def test_a_model_may_make_a_batch_of_one_image():
    with seeded(0):
        assert errors(Tiles(), "int8", (3, 8, 8)).max() < 0.03


@needs_x86
@pytest.mark.parametrize("precision", ["int8", pytest.param("int8-mixed", marks=needs_vnni)])
def test_a_changed_derivative_keeps_the_signs_of_its_faint_parts(precision, monkeypatch):
    class Uneven(nn.Module):
        def forward(self, h):
            return h * torch.logspace(0, -4, h.shape[-1]).to(h)

    monkeypatch.setattr(paths, "_cpu_has_vnni", lambda: precision == "int8-mixed")
    with seeded(0):
        layers = [nn.Conv2d(3, 64, 3, 2), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 1), nn.ReLU()]
        model = nn.Sequential(*layers, Uneven(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    images, labels = small_batch(2, (3, 65, 65), dtype=torch.float32)
    objective = lpaa.get_attack("sprint").objective

    exact, found = (
        Engine(model, objective, images.shape[1:], workload=0, precision=each)
        for each in ("fp32", precision)
    )

    signs = [engine.evaluate(images, labels).gradient.sign() for engine in (exact, found)]
    assert found.precision == precision
    assert (signs[0] == signs[1]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("side", "images"), [(112, 16), (224, 4), (299, 4), (384, 4), (512, 4), (1000, 2), (2000, 1)]
)
def test_a_chunk_has_two_images_for_each_core_unless_they_are_huge(side, images, monkeypatch):
    monkeypatch.setattr(paths, "worker_count", lambda: 2)

    assert paths.chunk_size(torch.device("cpu"), torch.Size((3, side, side)), 2) == images


@pytest.mark.parametrize(
    ("rows_each", "images", "cores", "side", "batch_size", "rows"),
    [
        (1, 3, 2, 224, None, 1),
        (1, 1000, 2, 224, None, 2),
        (20, 1, 2, 224, None, 2),
        (20, 4, 2, 224, None, 4),
        (20, 1000, 4, 224, 80, 4),
        (20, 1000, 8, 224, None, 2),
        (20, 1000, 2, 299, None, 2),
        (20, 1000, 2, 224, 8, 2),
    ],
)
def test_a_core_takes_four_rows_only_if_they_are_many_and_fit(
    rows_each, images, cores, side, batch_size, rows, monkeypatch
):
    monkeypatch.setattr(paths, "worker_count", lambda: cores)
    wanted = paths.rows_to_fill_cores(rows_each, images)

    assert paths.rows_that_fit(wanted, torch.Size((3, side, side)), batch_size) == rows


def test_portable_kernels_match_too(monkeypatch):
    monkeypatch.setattr(paths.Path, "kernels", lambda *_, **__: Kernels())

    assert errors(architecture("resnet10t"), "fused").min() < 1e-5


@needs_x86
@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224"])
@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("precision", ["int8", pytest.param("int8-mixed", marks=needs_vnni)])
def test_integer_results_do_not_depend_on_the_batch(name, rows, precision, monkeypatch):
    monkeypatch.setattr(paths, "_cpu_has_vnni", lambda: precision == "int8-mixed")
    images, labels = small_batch(6, (3, 64, 64), 0, torch.float32)
    settings = {"workload": 0, "core_rows": rows, "precision": precision}
    engine = Engine(architecture(name), lpaa.Objective(), images.shape[1:], **settings)

    together = engine.evaluate(images, labels).gradient

    some = [4, 3, 1, 5, 0]
    assert torch.equal(engine.evaluate(images[some], labels[some]).gradient, together[some])
    # A lone image has every thread, and its float layers may add in another order.
    torch.testing.assert_close(engine.evaluate(images[1:2], labels[1:2]).gradient, together[1:2])


@pytest.mark.parametrize("device", DEVICES)
def test_lpaa_repeats_exactly_and_returns_to_the_images_device(device):
    images, labels = small_batch(4, dtype=torch.float32)
    attack = lpaa.DIM().with_lpa().with_pi()

    first, second = (
        attack.run(small_net(dtype=torch.float32).to(device), images, labels) for _ in range(2)
    )

    assert first.precision != "fp32"
    assert torch.equal(first.images, second.images)
    assert first.images.device == images.device
