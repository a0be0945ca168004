"""Surrogates for a user's classes: a linear head on a public backbone's frozen features."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from lpaa.bench.predict import logits_for, read_ahead
from lpaa.data.dataset import Dataset
from lpaa.data.files import write_atomically
from lpaa.data.images import Reader
from lpaa.engine.state import own_autograd_state
from lpaa.models.inspected import Inspected
from lpaa.models.loading import load_model

# Strong enough that the logits stay moderate, and so keep a useful gradient.
_DECAY = 0.01
_ABSENT = -30.0


def save_surrogate(
    backbone: str, data: Dataset, classes: int, read: Reader, device: torch.device, file: Path
) -> None:
    """As an ordinary checkpoint of that timm model."""
    model = load_model(backbone, device)
    network: Any = model.network
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        network.reset_classifier(0)
        features = _features(Inspected(model, (224, 224), quiet=True), data, read)
        network.reset_classifier(classes)
    head = network.get_classifier()
    head.weight, head.bias = map(nn.Parameter, fitted_head(features, data.labels, classes))
    weights = {
        key: tensor.detach().cpu().contiguous() for key, tensor in network.state_dict().items()
    }
    write_atomically(file, save(weights))


def _features(backbone: Inspected, data: Dataset, read: Reader) -> Tensor:
    images, rows = read_ahead(read, [item.path for item in data]), []
    with backbone.tuned_for(len(data)):
        while batch := list(islice(images, 8)):
            rows.append(logits_for(backbone, torch.stack(batch)))
    return torch.cat(rows)


def fitted_head(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Multinomial logistic regression, in which every class that has images weighs the same."""
    with own_autograd_state(features.device), features.device:
        features, (present, rows, counts) = (
            features.double().clone(),
            labels.unique(return_inverse=True, return_counts=True),
        )
        centre = features.mean(0)
        scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
        inputs, rows = (features - centre) / scale, rows.clone()
        weight, bias = (
            torch.zeros(len(present), *shape).double().requires_grad_()
            for shape in (centre.shape, ())
        )
        search = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            search.zero_grad()
            error = F.cross_entropy(F.linear(inputs, weight, bias), rows, 1 / counts.double())
            total = error + _DECAY * weight.square().sum()
            total.backward()
            return total

        search.step(loss)
        weights, biases = torch.zeros(classes, len(centre)), torch.full((classes,), _ABSENT)
        weights[present] = (weight / scale).float()
        biases[present] = (bias - (weight / scale) @ centre).float()
    return weights, biases
