"""Models with hooks, patches, settings and draws of a user's own."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial, partialmethod, wraps
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import CLASSES, Apply, engine_for, gradient, small_batch, small_net, small_transformer
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import lpaa
from lpaa.bench.predict import logits_for
from lpaa.engine.cache import _caches
from lpaa.engine.engine import Engine
from lpaa.engine.forward import FusedForward, fused_forward
from lpaa.engine.library_code import is_library_code
from lpaa.engine.stand_in import StandIn
from lpaa.engine.surrogate import Exact

X, Y = small_batch(4, dtype=torch.float32)


def net():
    return small_net(dtype=torch.float32)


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


def by_partial_method(_, monkeypatch):
    setting = SimpleNamespace(share=1.0)
    patch = partialmethod(lambda _, x, setting: damped(x.tanh(), setting), setting=setting)
    monkeypatch.setattr(nn.Tanh, "forward", patch)
    return setting, ()


def by_patched_function(_, monkeypatch):
    setting = SimpleNamespace(share=1.0)
    monkeypatch.setattr(F, "relu", lambda x, inplace: damped(x.relu(), setting))
    return setting, ()


def by_global_hook(_, monkeypatch):
    setting = SimpleNamespace(share=1.0)
    monkeypatch.setitem(
        nn.modules.module._global_forward_hooks,
        -1,
        lambda module, _, out: damped(out, setting) if isinstance(module, nn.Tanh) else out,
    )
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
        by_partial_method, by_patched_function, by_global_hook, by_derivative,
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


ODDS, OUTSIDE = torch.tensor([1, 1e-9]), random.Random(0)
VARIATIONS = {
    "Python's": lambda _: random.uniform(0.9, 1.1),
    "rare, of Python's": lambda _: 1.0 + (random.random() < 1e-9),
    "rare, of one outside": lambda _: 1.0 + (OUTSIDE.uniform(0, 1) < 1e-9),
    "rare, of NumPy's": lambda _: 1.0 + (np.random.rand() < 1e-9),
    "rare, of its own": lambda self: 1.0 + (self.generator.random() < 1e-9),
    "rare, of PyTorch's": lambda _: 1.0 + bool(torch.rand(()) < 1e-9),
    "rare, by its own odds": lambda _: 1.0 + torch.multinomial(ODDS, 1).item(),
    "like a weight": lambda _: 0.5 + torch.rand_like(X[0, 0, 0, :CLASSES]),
    "seeded alike": lambda _: 0.5 + torch.rand(CLASSES, generator=torch.Generator().manual_seed(0)),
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


def test_another_threads_draws_cost_no_path():
    with ThreadPoolExecutor(1) as other:
        model = nn.Sequential(
            net(), Varying(lambda _: 1.0 + (other.submit(random.random).result() > 1))
        )

        assert lpaa.MIFGSM().run(model, X, Y, precision="fused").precision == "fused"


def paths_of_a_steady_and_a_random_model():
    models = (
        nn.Sequential(net(), Varying(d)) for d in (lambda _: 1, VARIATIONS["rare, of Python's"])
    )
    return [lpaa.FGSM().run(model, X, Y, precision="fused").precision for model in models]


def test_a_profiler_changes_no_path_and_keeps_running():
    with torch.profiler.profile(with_stack=True):
        profiler = sys.getprofile()
        assert paths_of_a_steady_and_a_random_model() == ["fused", "fp32"]
        assert sys.getprofile() is profiler


def test_a_debuggers_prompt_changes_no_path():
    found, tracer = [], sys.gettrace()
    sys.settrace(lambda *_: found.extend(paths_of_a_steady_and_a_random_model()))
    (lambda: sys.settrace(tracer))()

    assert found == ["fused", "fp32"]


def test_a_librarys_model_needs_no_gradient_to_show_that_it_is_unchanged(monkeypatch):
    model = net()
    engine_for(model).evaluate(X, Y)
    monkeypatch.setattr(Exact, "__call__", None)

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_only_a_librarys_code_shares_the_callers_weights(is_hooked):
    class Pruning(lpaa.Derivative):
        def __call__(self, models):
            models[0][0].weight[0] = 0
            models[0][4] = nn.GELU()
            return nullcontext()

    class Scaling(lpaa.Objective):
        def __call__(self, models, points, labels):
            models[0][0].weight.mul_(2)
            return super().__call__(models, points, labels)

    model = net()
    shared = StandIn(model, torch.float32).model
    if is_hooked:
        model.register_forward_hook(lambda *_: None)
    for objective in lpaa.Objective(derivatives=(Pruning(),)), Scaling():
        Engine(model, objective, X.shape[1:], workload=0).evaluate(X, Y)

    assert shared[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert shared[1].running_var.data_ptr() != model[1].running_var.data_ptr()
    assert model[0].weight.requires_grad
    assert isinstance(model[4], nn.ReLU)
    assert_close(model.state_dict(), net().state_dict(), atol=0, rtol=0)


class Gate(nn.Module):
    """Doubles what passes its limit, in the units that it keeps."""

    def __init__(self):
        super().__init__()
        self.settings, self.units = SimpleNamespace(limit=9.0), torch.ones(3, 12, 12)
        self.register_buffer("kept", torch.ones(3, 12, 12, dtype=torch.bool))

    def forward(self, x):
        return x + (x > self.settings.limit) * self.kept * self.units * x


@pytest.mark.parametrize(
    ("limit", "change"),
    [
        (9.0, lambda gate: setattr(gate.settings, "limit", 1.0)),
        (1.0, lambda gate: gate.kept.data.fill_(False)),
        (1.0, lambda gate: setattr(gate, "units", -gate.units)),
        (9.0, lambda gate: setattr(gate.settings, "limit", torch.tensor(1.0))),
        (torch.tensor(9.0), lambda gate: gate.settings.limit.fill_(1)),
    ],
    ids=["number", "mask", "tensor", "kind", "inner tensor"],
)
def test_a_setting_that_no_probe_image_reaches_is_never_stale(limit, change):
    model, bright = nn.Sequential(Gate(), net()), 2 * X
    model[0].settings.limit = limit
    before = engine_for(model).evaluate(bright, Y).gradient

    change(model[0])

    after = (engine := engine_for(model)).evaluate(bright, Y).gradient
    assert_close(after, gradient(model, bright, Y))
    assert engine.precision == "fused"
    assert not torch.allclose(after, before)


def test_a_counter_of_calls_costs_no_second_build(traces):
    model = nn.Sequential(net(), Varying(lambda _: 1.0))
    for _ in range(2):
        engine_for(model).evaluate(X, Y)

    assert len(traces) == 1


def test_a_sweep_keeps_no_more_gradients_than_programs():
    model = net()
    for weight in range(1, 9):
        objective = lpaa.Objective(weights=(weight,))
        Engine(model, objective, X.shape[1:], workload=0, precision="fused").evaluate(X, Y)

    assert len(_caches[model]._uses) == 5


def tapped():
    """A hook collects features for a second head, through a closure."""
    model, features = nn.Module(), {}
    model.net, model.features = net(), features
    model.net[6].register_forward_hook(lambda _, __, out: features.update(last=out))
    model.forward = lambda x: model.net(x) + model.features["last"][:, :CLASSES]
    return model


def patched():
    model = net()
    usual = model.forward
    model.forward = lambda x: usual(2 * x - 1)
    return model


def pruned():
    model = net()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def with_a_view_of_a_buffer():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("both", torch.zeros(2))
            self.register_buffer("first", self.both[:1])

        def forward(self, x):
            self.both.fill_(2)
            return x * self.first

    return nn.Sequential(Aliased(), net())


class Around(nn.Module):
    def __init__(self, function=lambda self, x: self.net(2 * x - 1)):
        super().__init__()
        self.net = net()
        self.__class__ = type("Own", (type(self),), {"forward": function})


def with_a_closure_in_a_dict():
    model = Around(lambda self, x: self.heads["main"](x))
    model.heads = {"main": lambda x: model.net(2 * x - 1)}
    return model


def recorded():
    class Recorder:
        def hook(self, _, __, out):
            self.last = out

    recorder = Recorder()
    model = Around(lambda self, x: self.net(x) + recorder.last[:, :CLASSES])
    model.net[6].register_forward_hook(recorder.hook)
    return model


REACHING = [tapped, patched, pruned, with_a_closure_in_a_dict, recorded]


@pytest.mark.parametrize("precision", ["fp32", "fused", "bf16"])
@pytest.mark.parametrize("make", REACHING)
def test_a_model_that_reaches_itself_is_attacked_whole_and_left_as_it_was(make, precision):
    def snapshot():
        tensors = [*model.parameters(), *model.buffers()]
        weights = [getattr(each, "weight", X).dtype for each in model.modules()]
        modes = [each.training for each in model.modules()]
        return [(id(each), each.requires_grad, each.tolist()) for each in tensors], weights, modes

    model, expected = make().train(), gradient(make().eval(), X, Y)
    before, engine = snapshot(), engine_for(model, precision=precision)

    found = engine.evaluate(X, Y).gradient

    assert (found - expected).norm() < (0.1 if precision == "bf16" else 1e-5) * expected.norm()
    assert engine.precision == precision
    assert snapshot() == before


@pytest.mark.parametrize("make", REACHING)
def test_a_model_that_reaches_itself_is_scored_whole(make):
    scorer = FusedForward(make().train(), X.shape[1:])

    assert_close(scorer(X), make().eval()(X))


def test_buffers_that_share_memory_still_do():
    engine = engine_for(with_a_view_of_a_buffer(), precision="fp32")

    assert_close(engine.evaluate(X, Y).gradient, gradient(with_a_view_of_a_buffer(), X, Y))


def test_a_model_in_training_drops_what_it_kept_in_eval_mode():
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = {}

        def train(self, mode=True):
            self.kept.clear()
            return super().train(mode)

        def forward(self, x):
            return x if self.training else x * self.kept.setdefault("factor", 2)

    model = nn.Sequential(Keeping(), net())

    lpaa.FGSM()(model, X, Y)

    assert (model[0].kept, model[0].training, model[1].training) == ({}, True, False)


def rounded_straight_through(x):
    x = x.clone()
    x.data = (x.data * 31).round() / 31
    return x


def clipped_in_numpy(x):
    if (x := x.clone()).requires_grad:
        x.register_hook(lambda g: g.clamp(max=float(np.percentile(g.numpy(), 99))))
    return x


@pytest.mark.parametrize("step", [rounded_straight_through, clipped_in_numpy])
def test_a_step_that_a_trace_would_miss_is_not_lost(step):
    model = nn.Sequential(Apply(step), net())
    engine = engine_for(model, precision="int8")

    assert_close(engine.evaluate(X, Y).gradient, gradient(model, X, Y))
    assert engine.precision == "fp32"


@pytest.mark.parametrize(
    "methods",
    [
        {"train": lambda self, loader, epochs: None},
        {"train": lambda self, epochs=5: None},
        {"eval": lambda self, loader=(): pytest.fail("an evaluation loop ran")},
    ],
)
def test_a_method_that_is_no_switch_is_no_obstacle(methods):
    model = type("Trainer", (nn.Sequential,), methods)(net().train())

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert model.training


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_a_hook_collects_does_not_pile_up_in_the_callers_model(precision):
    model = net()
    model.collected = collected = []
    model[2].register_forward_hook(lambda _, __, out: collected.append(out))

    lpaa.MIFGSM()(model, X, Y, precision=precision)

    assert [(each.dtype, each.requires_grad) for each in collected] == [(torch.float32, False)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1, 5)[:, 1],
        lambda: torch.from_numpy(np.array([])),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.sparse_coo_tensor(size=(10**6, 10**6), check_invariants=True),
    ],
    ids=["column", "empty", "conjugate", "meta", "sparse"],
)
def test_a_model_may_hold_any_tensor(make):
    model = nn.Sequential(net(), Damping())
    model.held = make()
    engine = engine_for(model)

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert engine.precision == "fused"


def test_a_model_that_fails_only_while_watched_runs_as_it_is():
    def shy(x):
        assert not torch.overrides.has_torch_function((x,))
        return x

    engine = engine_for(nn.Sequential(Apply(shy), net()))

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert engine.precision == "fp32"


def test_a_compiled_model_takes_the_fast_path():
    engine = engine_for(torch.compile(net(), fullgraph=True, backend="eager"))

    assert_close(engine.evaluate(X, Y).gradient, gradient(net(), X, Y))
    assert engine.precision == "fused"


def test_a_layer_that_an_ensemble_shares_has_its_derivative_changed_once():
    model, attack = small_transformer(), lpaa.get_attack("tgr", steps=1)
    expected = attack(model, X.double(), Y)
    model.register_forward_hook(lambda *_: None)

    assert_close(attack([model, nn.Sequential(model)], X.double(), Y), expected)


def test_a_librarys_functions_are_not_taken_for_a_users():
    model = torchvision.models.VisionTransformer(12, 4, 1, 2, 8, 8)
    assert is_library_code(model)

    model.norm_layer = partial(nn.Sequential, Damping())
    assert not is_library_code(model)


class ReturnsNothing(Around):
    def train(self, mode=True):
        super().train(mode)


class ReturnsItsNet(Around):
    def eval(self):
        return self.net.eval()


class OwnEval(Around):
    def __init__(self):
        super().__init__(lambda self, x: self.net(x) * self.sign)
        self.sign = -1

    def eval(self):
        self.sign = 1
        return super().eval()


class Merging(Around):
    """As a LoRA layer does."""

    def train(self, mode=True):
        if mode != self.training:
            self.net[0].weight.data += -0.1 if mode else 0.1
        return super().train(mode)


class Configured(Around):
    def __init__(self):
        super().__init__(lambda self, x: self.net(x * self.settings.gain))
        self.settings = SimpleNamespace(gain=3)

    def train(self, mode=True):
        self.settings.gain = 3 if mode else 1
        return super().train(mode)


class Flagged(Configured):
    def __init__(self):
        super().__init__()
        self.settings = type("Settings", (), {"gain": 3})()


class Listing(Around):
    def __init__(self):
        super().__init__(lambda self, x: self.net(x) + self.others[0](x))
        self.others = [Merging()]

    def train(self, mode=True):
        self.others[0].train(mode)
        return super().train(mode)


class Doubling(Around):
    def eval(self):
        self.net[0].weight.data *= 2
        return super().eval()


@pytest.mark.parametrize("make", [Doubling, lambda: nn.Sequential(OwnEval())])
def test_a_model_in_eval_mode_is_attacked_and_scored_as_it_is(make):
    model = make().eval()

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))
    assert_close(logits_for(model, (255 * X).byte()), model((255 * X).byte() / 255))


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_that_a_models_switch_keeps_on_is_refused(is_training):
    class Adapting(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].train()
            return self

    with pytest.raises(lpaa.InputError, match="each batch's own statistics"):
        lpaa.FGSM()(Adapting(nn.BatchNorm2d(3), net()).train(is_training), X, Y)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize(
    "kind", [ReturnsNothing, ReturnsItsNet, Merging, Configured, Flagged, OwnEval, Listing]
)
def test_a_models_own_switch_is_used_and_leaves_nothing_behind(kind, is_hooked):
    model, switched = kind(), kind()
    switched.eval()
    if is_hooked:
        model.register_forward_hook(lambda *_: None)

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(switched, X, Y))
    assert_close(
        logits_for(nn.Sequential(model), (255 * X).byte()), switched((255 * X).byte() / 255)
    )
    assert_close(model(X), kind()(X), atol=0, rtol=0)


def test_dropout_that_a_models_switch_keeps_on_is_scored_so():
    class Sampling(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].train()
            return self

    assert not logits_for(Sampling(net(), nn.Dropout(1)), (255 * X).byte()).any()


def test_a_weight_keeps_its_attributes():
    model = Around(lambda self, x: self.net(x * getattr(self.net[0].weight, "mask", 1))).eval()
    model.net[0].weight.mask = X[0].round()

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))


@pytest.mark.parametrize("precision", ["fp32", "fused"])
@pytest.mark.parametrize("cast", [torch.Tensor.half, lambda x: x.to(torch.float16)])
def test_a_half_model_runs_in_float32_whatever_its_code_says(cast, precision):
    mixing = X[0, 0, :CLASSES, :CLASSES].half()
    model = Around(lambda self, x: self.net(cast(x)) @ mixing).half()
    engine, wide = engine_for(model, precision=precision), net().half().float()

    expected = gradient(lambda x: wide(x) @ mixing.float(), X, Y)
    assert_close(engine.evaluate(X, Y).gradient, expected)
    assert (engine.precision, model(X).dtype) == (precision, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_is_scored_in_float32(dtype):
    half, pixels = net().to(dtype), (255 * X).byte()
    model = lpaa.load_model(half, mean=0.485, std=0.229)

    expected = net().to(dtype).float().eval()((pixels / 255 - 0.485) / 0.229)
    assert_close(logits_for(model, pixels), expected)
    assert model(X.to(dtype)).dtype == dtype


def test_a_loaded_model_takes_images_that_are_coarser_than_its_weights():
    model = lpaa.load_model(small_net(), mean=0.5, std=0.25)

    assert_close(model(X), small_net()((X.double() - 0.5) / 0.25))


def test_a_half_models_write_to_its_own_tensor_is_not_lost():
    def through_scratch(self, x):
        self.scratch[:1].fill_(2)
        return self.net(x * self.scratch.sum())

    model, wide = Around(through_scratch).half(), net().half().float()
    model.scratch = torch.zeros(2).half()
    stand_in = StandIn(model, torch.float32).model

    assert_close(stand_in(X), wide(2 * X))


def test_a_float64_buffer_is_not_narrowed():
    model = Around(lambda self, x: self.net((x.double() @ self.mixing).float())).eval()
    model.register_buffer("mixing", X[0, 0].double())

    assert_close(engine_for(model).evaluate(X, Y).gradient, gradient(model, X, Y))


def test_a_librarys_threshold_may_come_from_numpy():
    model = nn.Sequential(nn.Hardtanh(), net())
    for model[0].max_val in np.array([2, 1.5]):
        assert_close(engine_for(model).evaluate(2 * X, Y).gradient, gradient(model, 2 * X, Y))


class AlwaysTraining(nn.BatchNorm2d):
    def train(self, mode=True):
        return self


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(6, track_running_stats=False), AlwaysTraining(6)])
def test_batch_norm_on_a_batchs_statistics_is_refused_unless_images_stay_apart(norm):
    apart = Around(lambda self, x: torch.cat([self.net(each) for each in x.split(1)]))
    apart.net[1] = norm

    with pytest.raises(lpaa.InputError, match="would depend on its neighbours"):
        engine_for(apart.net)
    assert_close(engine_for(apart).evaluate(X, Y).gradient, gradient(apart.eval(), X, Y))
