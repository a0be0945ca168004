"""Make the model that docs/audit.md audits: python examples/train_tutorial_model.py nips17

It sorts the NIPS 2017 images into four classes, trains a head on DenseNet-121 with a third of them,
and leaves the others in tutorial/photos. `build` gives the model, which is also saved as ONNX.
"""

import shutil
import sys
from collections import Counter
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import normalize

import lpaa

FOLDER = Path("tutorial")
BACKBONE = "densenet121.tv_in1k"
# By ImageNet's class numbers. Whatever is in no group is a thing.
GROUPS = {
    "animal": range(398),
    "building": (
        415, 437, 442, 467, 489, 498, 525, 582, 663, 672, 716, 839, 853, 858, 865, 873, 888, 900,
        912, 915,
    ),
    "thing": (),
    "vehicle": (417, 472, 475, 510, 537, 555, 581, 595, 603, 609, 705, 734, 780, 814, 829),
}  # fmt: skip


def build():
    """The trained network. It takes images that are normalised as ImageNet's."""
    network = timm.create_model(BACKBONE, num_classes=len(GROUPS))
    network.load_state_dict(torch.load(FOLDER / "weights.pt"))
    return network


def sort_into_folders(source):
    data, counts = lpaa.load_data(source)[:200], Counter()
    for item, label in zip(data, data.labels.tolist(), strict=True):
        group = next((name for name, classes in GROUPS.items() if label in classes), "thing")
        place = FOLDER / ("photos" if counts[group] % 3 else "training") / group
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(item.path, place)
        counts[group] += 1


def train():
    data = lpaa.load_data(FOLDER / "training")
    network = timm.create_model(BACKBONE, pretrained=True, num_classes=len(GROUPS)).eval()
    images = normalize(data.images(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    head, labels = network.get_classifier(), data.labels
    with torch.no_grad():
        maps = torch.cat([network.forward_features(batch) for batch in images.split(8)])
        features = network.forward_head(maps, pre_logits=True)
    # There are few images and most are things, so classes weigh the same and weights stay small.
    centre, optimiser = features.mean(0), torch.optim.Adam(head.parameters(), 1e-3)
    for _ in range(500):
        optimiser.zero_grad()
        error = F.cross_entropy(head(features - centre), labels, 1 / labels.bincount())
        (error + head.weight.square().sum()).backward()
        optimiser.step()
    head.bias.data -= head.weight.data @ centre
    torch.save(network.state_dict(), FOLDER / "weights.pt")
    torch.onnx.export(network, (images[:1],), FOLDER / "model.onnx", verbose=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    sort_into_folders(sys.argv[1])
    train()
