"""Each of a CPU's cores takes rows of its own through probes, views and the model."""

import random
import threading
import time
from concurrent.futures import CancelledError, wait
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import small_batch, small_net
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lpaa
from lpaa.bench.job import run_engine
from lpaa.data.images import Reader
from lpaa.engine import paths
from lpaa.engine.blocks import tapering_blocks
from lpaa.engine.engine import Engine
from lpaa.engine.program import Program
from lpaa.engine.workers import Workers
from lpaa.models.inspected import Inspected

MODEL = small_net(dtype=torch.float32)
X, Y = small_batch(5, (3, 20, 24), dtype=torch.float32)
POOL = lpaa.Pool(small_batch(6, X.shape[1:], seed=1, dtype=torch.float32)[0])


@pytest.fixture(autouse=True)
def evaluating_threads(monkeypatch):
    """Two cores, for which these small images count as large. Lists who asked for gradients."""
    monkeypatch.setattr(paths, "is_large", lambda shape: True)
    threads, evaluate, before = [], Engine.evaluate, torch.get_num_threads()

    def noted(engine, points, labels):
        threads.append(threading.current_thread())
        return evaluate(engine, points, labels)

    monkeypatch.setattr(Engine, "evaluate", noted)
    torch.set_num_threads(2)
    yield threads
    torch.set_num_threads(before)


def short(name):
    settings = {"pool": POOL} if lpaa.get_attack(name).partners_needed else {}
    settings |= {"ops": {"n": 2}, "l2t": {"chains": 1}, "lpaa": {"n": 3}}.get(name, {})
    return lpaa.get_attack(name, steps=2, norm="l2", eps=1.0, **settings)


@pytest.mark.parametrize("name", [
    "mifgsm", "ni", "gmi", "emi", "vni", "gra", "pgn", "dim", "tim", "admix", "sia", "bsr", "ssm",
    "decowa", "anda", "mumodig", "ops", "l2t", "patchout", "lpaa", "dim+lpa",
])  # fmt: skip
def test_cores_give_what_one_thread_does(name, evaluating_threads):
    attack = short(name)

    apart = attack.run(MODEL, X, Y, precision="fused")
    assert threading.current_thread() not in evaluating_threads
    alone = attack.run(MODEL, X, Y, precision="fused", batch_size=7)

    assert evaluating_threads[-1] is threading.current_thread()
    assert apart.gradients_per_image == alone.gradients_per_image
    # A ReLU at its threshold may flip.
    assert (apart.images - alone.images).flatten(1).norm(dim=1).max() < 0.01


@pytest.mark.skipif(not paths.is_x86(), reason="integer paths need an x86 CPU")
@pytest.mark.parametrize("images", [4, 7])
def test_four_rows_at_once_give_what_two_do(images, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 3, 1), MODEL)
    x, y = small_batch(images, X.shape[1:], dtype=torch.float32)
    attack, sizes, run = lpaa.VMI(steps=2, n=17, norm="l2", eps=1.0), set(), Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda p, *a: sizes.add(len(a[0])) or run(p, *a))

    in_fours = attack(model, x, y, precision="int8-backward")
    assert sizes == {4}
    in_pairs = attack(model, x, y, precision="int8-backward", batch_size=8)

    assert sizes == {2, 4}
    assert (in_fours - in_pairs).flatten(1).norm(dim=1).max() < 0.01


@pytest.mark.parametrize(("name", "images"), [("mifgsm", 4), ("lpaa", 8)])
def test_a_runs_chunk_fills_each_cores_rows(name, images):
    read, model = Reader((224, 224)), Inspected(MODEL, (224, 224))
    engine = run_engine(lpaa.get_attack(name), [model], read, model.shape, planned=1)

    assert engine.chunk_size == images


def test_sums_do_not_depend_on_which_core_is_late(monkeypatch):
    attack, evaluate, lots = short("vmi"), Engine.evaluate, random.Random(0)
    punctual = attack(MODEL, X, Y, precision="fused")

    def late(*arguments):
        time.sleep(lots.choice([0, 0.02]))
        return evaluate(*arguments)

    monkeypatch.setattr(Engine, "evaluate", late)
    assert torch.equal(attack(MODEL, X, Y, precision="fused"), punctual)


@pytest.mark.parametrize("name", ["vmi", "sim", "bsr"])
def test_an_images_result_does_not_depend_on_its_place(name):
    attack, order = short(name), [3, 0, 4, 1, 2]

    moved = attack(MODEL, X[order], Y[order], ids=order, precision="fused")

    assert torch.equal(moved, attack(MODEL, X, Y, precision="fused")[order])


@pytest.mark.parametrize("copies", [1, 6])
def test_the_callers_own_code_stays_on_its_thread(copies):
    seen, counts = set(), []

    @dataclass(frozen=True)
    class Own(lpaa.View):
        copies: int

        def __call__(self, points, draw):
            seen.add(threading.current_thread())
            return points * 1

    def count(gradients):
        seen.add(threading.current_thread())
        counts.append(gradients)

    for views in ((Own(copies),), lpaa.SIM(scales=copies).views):
        lpaa.Attack(views=views, steps=2).run(MODEL, X, Y, precision="fused", on_gradients=count)

    assert seen == {threading.current_thread()}
    assert sum(counts) == 2 * len(X) * 2 * copies


def test_an_interruption_does_not_wait_for_the_last_step(evaluating_threads):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lpaa.MIFGSM(steps=50_000).run(MODEL, X, Y, precision="fused", on_gradients=interrupt)

    assert len(evaluating_threads) < 50_000


def test_the_cores_stop_even_if_the_wait_for_them_is_interrupted(monkeypatch):
    running, evaluate = [], Engine.evaluate

    def slow(*arguments):
        time.sleep(0.02)
        return evaluate(*arguments)

    def interrupted(futures, timeout=None):
        if timeout:
            return wait(futures, timeout)
        running.extend(futures)
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "evaluate", slow)
    monkeypatch.setattr("lpaa.engine.workers.wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lpaa.MIFGSM(steps=5000).run(MODEL, X, Y, precision="fused", on_gradients=lambda _: 1 / 0)

    assert {type(future.exception(timeout=20)) for future in running} == {CancelledError}


def test_a_path_is_left_before_the_cores_start():
    class Branching(nn.Module):
        def forward(self, images):
            return MODEL(images if images.mean() > 0 else -images)

    found = lpaa.SIM(steps=1).run(Branching(), X, Y, precision="fused")

    assert found.precision == "fp32"
    assert torch.equal(found.images, lpaa.SIM(steps=1)(Branching(), X, Y, precision="fp32"))


def test_a_core_that_runs_out_of_memory_shrinks_the_batch(monkeypatch):
    attack, evaluate, caller = short("sim"), Engine.evaluate, threading.current_thread()
    expected = attack.run(MODEL, X, Y, precision="fused")

    def crowded(engine, points, labels):
        if threading.current_thread() is not caller and engine.gradients > 10:
            raise torch.OutOfMemoryError
        time.sleep(0.005)
        return evaluate(engine, points, labels)

    monkeypatch.setattr(Engine, "evaluate", crowded)
    found = attack.run(MODEL, X, Y, precision="fused")

    assert found.gradients_per_image == expected.gradients_per_image
    torch.testing.assert_close(found.images, expected.images, atol=1e-3, rtol=0)


def test_workers_can_be_used_after_an_error():
    workers, folded = Workers(), []
    with pytest.raises(ZeroDivisionError):
        workers.fold(lambda number: 1 / number, [1, 0, 2], folded.append, lambda: None)

    workers.fold(lambda n: workers.stop_if_asked() or n, [5, 6], folded.append, lambda: None)
    assert folded == [1, 5, 6]


@given(st.integers(1, 9), st.integers(1, 45), st.sampled_from([1, 2, 4]), st.integers(1, 8))
def test_tapering_blocks_cover_each_row_once_in_order_and_waste_no_call(images, rows, unit, cores):
    done, sizes = np.zeros(images, int), []
    for some, numbers in tapering_blocks(images, rows, unit, cores):
        assert (done[some] == numbers.start).all()
        done[some] = numbers.stop
        sizes.append(len(done[some]) * len(numbers))
        assert sizes[-1] % unit == 0 or (
            numbers.stop == rows and some.stop > images - images % unit
        )

    assert (done == rows).all()
    assert max(sizes) <= 8
    assert sizes[-1] <= unit
