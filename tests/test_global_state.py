"""PyTorch's switches for float32 products: ours during a call, the caller's after it."""

import pytest
import torch
from helpers import Apply, small_batch, small_net
from torch import backends, nn

import lpaa
from lpaa.bench.predict import logits_for
from lpaa.engine.state import without_tf32

CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def restored():
    before = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(before)


@pytest.mark.parametrize(("asked", "rounding"), [("medium", "bf16"), ("high", "tf32")])
def test_a_cpus_products_stay_whole_whatever_the_caller_trains_with(asked, rounding):
    seen, (images, labels) = set(), small_batch(2, dtype=torch.float32)
    note = Apply(lambda x: seen.add(backends.mkldnn.matmul.fp32_precision) or x)
    model = nn.Sequential(note, small_net(dtype=torch.float32))
    torch.set_float32_matmul_precision(asked)

    lpaa.FGSM()(model, images, labels)
    logits_for(model, (images * 255).byte())

    assert seen == {"ieee"}
    assert torch.get_float32_matmul_precision() == asked
    assert backends.mkldnn.matmul.fp32_precision == rounding


def test_a_model_may_use_cudnns_flags_while_tf32_is_off():
    with without_tf32(CUDA):
        with backends.cudnn.flags(enabled=False):
            assert not backends.cudnn.enabled
        switches = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
        assert {each.fp32_precision for each in switches} == {"ieee"}

    assert backends.cudnn.allow_tf32


def test_convolutions_still_follow_the_general_switch_afterwards():
    with without_tf32(CUDA):
        pass
    assert backends.cudnn.conv.fp32_precision == "tf32"

    backends.fp32_precision = "ieee"

    assert backends.cudnn.conv.fp32_precision == "ieee"


def test_a_callers_mix_of_old_and_new_switches_comes_back():
    backends.cudnn.conv.fp32_precision = "ieee"
    before = backends._get_fp32_precision_state()

    with without_tf32(CUDA):
        pass

    assert backends._get_fp32_precision_state() == before
