"""Choosing, checking, keeping and leaving a path."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from helpers import Apply, engine_for, gradient, small_batch, small_net
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import lpaa
from lpaa.engine import fast, paths
from lpaa.engine.forward import FusedForward
from lpaa.engine.workers import Workers

X, Y = small_batch(4, dtype=torch.float32)


def net():
    return small_net(dtype=torch.float32)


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


def test_a_threshold_that_no_probe_image_reaches_is_never_stale():
    model = nn.Sequential(nn.Hardtanh(0, 9), net())
    engine_for(model).evaluate(2 * X, Y)

    model[0].max_val = 1.5

    assert_close(engine_for(model).evaluate(2 * X, Y).gradient, gradient(model, 2 * X, Y))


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
