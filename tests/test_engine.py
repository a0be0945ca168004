"""Choosing, checking, keeping and leaving a path."""

import gc
import random
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CLASSES, gradient, small_batch, small_net
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.engine import fast, paths
from lpaa.engine.callers_model import private_copy
from lpaa.engine.engine import Engine
from lpaa.engine.forward import FusedForward, fused_forward
from lpaa.engine.surrogate import Exact
from lpaa.engine.workers import Workers

X, Y = small_batch(4, dtype=torch.float32)


def net():
    return small_net(dtype=torch.float32)


def engine_for(model, **options):
    options = {"workload": 0, "precision": "fused"} | options
    return Engine(model, lpaa.Objective(), X.shape[1:], **options)


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], fast.trace
    monkeypatch.setattr(fast, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.mean() > 0.4 else x,
        lambda x: x * x[x > 0.5].numel() ** 0,
        lambda x: x * torch.from_numpy(x.detach().contiguous().numpy() ** 4).sin(),
        lambda x: x if x.detach().mean().tolist() < 0.9 else -x,
        lambda x: x if x.detach().numpy().mean() < 0.9 else -x,
    ],
    ids=["branch", "boolean index", "numpy", "branch by tolist", "branch by numpy"],
)
def test_a_model_that_cannot_be_traced_runs_as_it_is(function, caplog):
    model = nn.Sequential(Apply(function), net())
    engine = engine_for(model)

    assert_close(engine.evaluate(X, Y).gradient, gradient(model, X, Y))
    assert engine.precision == "fp32"
    assert "Not using fused" in caplog.text


def test_a_model_that_cannot_be_copied_is_borrowed_and_given_back():
    model = net().train()
    model.lock = threading.Lock()

    found = engine_for(model).evaluate(X, Y).gradient

    assert model.training
    assert_close(found, gradient(net(), X, Y))


@pytest.mark.parametrize("fault", [torch.neg, lambda g: 3 * g, lambda g: g * torch.nan])
def test_a_wrong_fast_path_is_caught(monkeypatch, fault):
    call = fast.Program.__call__
    monkeypatch.setattr(fast.Program, "__call__", lambda *a: [call(*a)[0], fault(call(*a)[1])])
    engine = engine_for(net(), precision="int8")

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert engine.precision == "fp32"


def test_a_small_call_builds_nothing_and_a_repeated_one_builds_once(traces):
    model = net()

    assert lpaa.MIFGSM().run(model, X[:1], Y[:1]).precision == "fp32"
    assert not traces
    lpaa.MIFGSM()(model, X, Y, precision="fused")
    lpaa.DIM()(model, X, Y, precision="fused")
    assert len(traces) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.neg_(),
        lambda model: model[1].running_var.mul_(9),
        lambda model: model.load_state_dict(small_net(1).state_dict()),
        lambda model: setattr(model, "4", nn.GELU()),
        lambda model: setattr(model[0], "padding", (0, 0)),
        lambda model: model[2].register_full_backward_hook(lambda _, g, __: (-g[0],)),
    ],
    ids=["data", "buffer", "checkpoint", "module", "attribute", "hook"],
)
def test_a_changed_model_never_gets_a_stale_copy(change):
    model = net()
    before = engine_for(model).evaluate(X, Y).gradient

    change(model)

    after = engine_for(model).evaluate(X, Y).gradient
    assert_close(after, gradient(model, X, Y))
    assert not torch.allclose(after, before)


def damped(x, setting):
    """The same values, whatever the setting, and only their gradient damped by it."""
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * setting.share)
    return x


class Damping(nn.Module):
    share = 1.0

    def forward(self, x):
        return damped(x, self)


def by_module(model, _):
    model.append(Damping())
    return model[-1], ()


def by_forward_hook(model, _):
    setting = SimpleNamespace(share=1.0)
    model[2].register_forward_hook(lambda _, __, out: damped(out, setting))
    return setting, ()


def by_backward_hook(model, _):
    setting = SimpleNamespace(share=1.0)
    model[2].register_full_backward_hook(lambda _, g, __: (g[0] * setting.share,))
    return setting, ()


def by_replaced_method(model, _):
    setting = SimpleNamespace(share=1.0)
    model[2].forward = lambda x: damped(x.tanh(), setting)
    return setting, ()


def by_patched_class(_, monkeypatch):
    setting, usual = SimpleNamespace(share=1.0), nn.Tanh.forward
    monkeypatch.setattr(nn.Tanh, "forward", wraps(usual)(lambda *a: damped(usual(*a), setting)))
    return setting, ()


def by_derivative(*_):
    @dataclass
    class Damped(lpaa.Derivative):
        share: float = 1.0

        def __call__(self, models):
            return models[0][2].register_forward_hook(lambda _, __, out: damped(out, self))

    return (part := Damped()), (part,)


@pytest.mark.parametrize(
    "way",
    [
        by_module, by_forward_hook, by_backward_hook, by_replaced_method, by_patched_class,
        by_derivative,
    ],
)  # fmt: skip
def test_a_setting_of_the_backward_pass_alone_is_never_stale(way, monkeypatch, traces):
    model, whole = net(), gradient(net(), X, Y)
    setting, derivatives = way(model, monkeypatch)
    objective = lpaa.Objective(derivatives=derivatives)

    for setting.share, builds in (1.0, 1), (1.0, 1), (0.99, 2), (0.99, 2):
        engine = Engine(model, objective, X.shape[1:], workload=0, precision="fused")

        found = engine.evaluate(X, Y).gradient
        assert (found - setting.share * whole).norm() < 1e-4 * whole.norm()
        assert (engine.precision, len(traces)) == ("fused", builds)


def test_a_patch_that_is_taken_off_leaves_nothing_behind(monkeypatch):
    model = net()
    with monkeypatch.context() as patched:
        by_patched_class(model, patched)[0].share = 0.5
        engine_for(model).evaluate(X, Y)

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))


class Varying(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator, self.calls = draw, np.random.default_rng(0), 0

    def forward(self, x):
        self.calls += 1
        return x * self.draw(self)


VARIATIONS = {
    "Python's": lambda _: random.uniform(0.9, 1.1),
    "rare, of Python's": lambda _: 1.0 + (random.random() < 1e-9),
    "rare, of NumPy's": lambda _: 1.0 + (np.random.rand() < 1e-9),
    "rare, of its own": lambda self: 1.0 + (self.generator.random() < 1e-9),
    "rare, of PyTorch's": lambda _: 1.0 + bool(torch.rand(()) < 1e-9),
    "like a weight": lambda _: 0.5 + torch.rand_like(X[0, 0, 0, :CLASSES]),
    "in turn": lambda self: 1 + self.calls % 3 / 10,
}


@pytest.mark.parametrize("draw", VARIATIONS.values(), ids=VARIATIONS)
def test_a_model_that_varies_from_call_to_call_is_not_frozen_in_one_draw(draw):
    model = nn.Sequential(net(), Varying(draw))
    images = small_batch(4, (3, 224, 224), dtype=torch.float32)[0]

    assert lpaa.MIFGSM(steps=1).run(model, images, Y, precision="int8").precision == "fp32"
    assert fused_forward(model, images.shape[1:], images=1000) is None


def test_a_generator_that_is_idle_or_drawn_from_once_costs_no_path():
    once = cache(random.random)
    model = nn.Sequential(net(), Varying(lambda self: 1.0 + (self.calls == 2 and once() > 1)))

    assert lpaa.MIFGSM().run(model, X, Y, precision="fused").precision == "fused"
    assert once.cache_info().misses == 1


def test_a_librarys_model_needs_no_gradient_to_show_that_it_is_unchanged(monkeypatch):
    model = net()
    engine_for(model).evaluate(X, Y)
    monkeypatch.setattr(Exact, "__call__", None)

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))


def test_only_a_librarys_code_shares_the_callers_weights():
    class Pruning(lpaa.Derivative):
        def __call__(self, models):
            models[0][0].weight[0] = 0
            return nullcontext()

    model = net()
    shared = private_copy(model, torch.float32)
    lpaa.get_attack(Pruning())(model, X, Y)

    assert shared[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert shared[1].running_var.data_ptr() != model[1].running_var.data_ptr()
    assert model[0].weight.requires_grad
    assert_close(model.state_dict(), net().state_dict(), atol=0, rtol=0)


def test_the_cache_does_not_keep_a_model_alive():
    model = net()
    lpaa.MIFGSM()(model, X, Y, precision="fused")
    reference = weakref.ref(model)

    del model
    gc.collect()

    assert reference() is None


@pytest.mark.parametrize("build", ["fp32", "fused", "int8", "forward"])
def test_no_copy_of_the_weights_waits_for_the_garbage_collector(build):
    engine_for(net(), precision="int8").evaluate(X, Y)  # a first use leaves garbage of its imports
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        if build == "forward":
            FusedForward(net().requires_grad_(False), X.shape[1:])
        else:
            lpaa.get_attack("sprint", gradients=1)(net(), X, Y, precision=build)
        gc.collect()
        assert not {torch.Tensor, nn.Parameter} & set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_workers_start_without_room_for_their_heaps(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    with monkeypatch.context() as patched:
        patched.setattr(torch, "UntypedStorage", refuse)
        workers = Workers()

    assert workers.map(abs, [-1, 2]) == [1, 2]


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "rounds"), [("fp32", False), ("bf16", True)])
def test_views_round_their_products_only_beside_bfloat16(precision, rounds):
    errors, matrix = [], torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).cuda()

    def error():
        return float((matrix @ matrix - matrix.double() @ matrix.double()).abs().max())

    class Measuring(lpaa.View):
        def __call__(self, points, draw):
            errors.append(error())
            return points

    result = lpaa.get_attack(Measuring()).run(net().cuda(), X, Y, precision=precision)

    assert result.precision == precision
    assert {each > 1e-3 for each in errors[1:]} == {rounds}
    assert error() < 1e-3


def test_a_view_that_runs_out_of_memory_gets_smaller_batches():
    class Hungry(lpaa.View):
        def __call__(self, points, draw):
            if len(points) > 1:
                raise torch.OutOfMemoryError
            return points

    result = lpaa.get_attack(Hungry(), "gmi").run(net().double(), X.double(), Y)

    assert_close(result.images, lpaa.GMI()(net().double(), X.double(), Y))
    assert result.gradients_per_image == 15


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
@pytest.mark.parametrize("precision", ["fp32", "fused"])
def test_running_out_of_memory_shrinks_the_batch_and_goes_on(precision, error):
    def small_device(images):
        if len(images) > 1:
            raise error
        return images

    engine = engine_for(nn.Sequential(Apply(small_device), net()), precision=precision)

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert (engine.gradients, engine.precision) == (4, precision)


@pytest.mark.cuda
def test_a_full_gpu_shrinks_the_batch_and_goes_on():
    wide = nn.Sequential(nn.Conv2d(3, 512, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images, labels = small_batch(4, (3, 224, 224), dtype=torch.float32)
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        result = lpaa.LPAA().run(wide.cuda(), images, labels)  # 80 rows need over 8 GB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert result.gradients_per_image == 305
    assert result.precision != "fp32"


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 50))
def test_blocks_cover_each_row_once_within_the_batch_size(images, rows, batch_size):
    visits = torch.zeros(images, rows)
    for index, numbers in engine_for(net(), batch_size=batch_size).blocks(images, rows):
        assert visits[index, numbers].numel() <= batch_size
        visits[index, numbers] += 1

    assert (visits == 1).all()


@pytest.mark.parametrize(
    ("batch", "cap", "room", "most_viewed", "most_evaluated"),
    [(6, None, 99, 20, 5), (6, 4, 99, 4, 4), (4, None, 8, 4, 4), (1, None, 2, 1, 1)],
    ids=["four batches", "capped", "out of memory", "out of memory at batches of one"],
)
def test_a_large_card_views_several_batches_at_once_if_it_may(
    batch, cap, room, most_viewed, most_evaluated, monkeypatch
):
    viewed, evaluated = [], []

    class Counting(lpaa.View):
        def __call__(self, points, draw):
            if len(points) > room:
                raise torch.OutOfMemoryError
            viewed.append(len(points))
            return points

    images, attack = X.double(), lpaa.get_attack(Counting(), "sim", steps=2)
    expected = lpaa.get_attack("sim", steps=2)(net().double(), images, Y)
    model = nn.Sequential(Apply(lambda x: evaluated.append(len(x)) or x), net().double())
    on_a_card = partial(paths.viewed_batch, torch.device("cuda"))
    monkeypatch.setattr(paths, "_gibibytes", lambda _: 80)
    monkeypatch.setattr(paths, "viewed_batch", lambda _, *rest: on_a_card(*rest))
    monkeypatch.setattr(paths, "micro_batch", lambda *_, **__: batch)

    assert_close(attack(model, images, Y, batch_size=cap), expected)
    assert (max(viewed), max(evaluated)) == (most_viewed, most_evaluated)


def test_a_model_may_hold_a_sparse_tensor():
    model = net()
    model.register_buffer("unused", torch.eye(3).to_sparse())

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(net(), X, Y))
