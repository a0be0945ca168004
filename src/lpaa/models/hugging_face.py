"""Models of Hugging Face's Transformers, with their processor's preprocessing."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lpaa.errors import InputError, needs_extra
from lpaa.models.fine_tuned import checkpoint_of, checkpoint_path
from lpaa.models.hubs import downloaded, hub_files
from lpaa.models.loaded import Loaded
from lpaa.models.specs import Spec
from lpaa.models.weights import require_all_fit, unwrapped


def from_hugging_face(spec: Spec) -> Loaded:
    with needs_extra("hf"):
        import transformers

    folder = Path(spec.reference).expanduser()
    place = str(folder) if folder.is_dir() else spec.reference

    def load(kind: Any, **options: Any) -> Any:
        return downloaded(
            spec, lambda: kind.from_pretrained(place, trust_remote_code=False, **options)
        )

    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForImageClassification
    if spec.checkpoint:
        build = partial(kind.from_config, load(transformers.AutoConfig), trust_remote_code=False)
        network = _hugging_face_checkpoint(downloaded(spec, build), spec)
    else:
        network, report = load(kind, output_loading_info=True, dtype="float32")
        if missing := [k for k in report["missing_keys"] if not k.endswith("num_batches_tracked")]:
            raise InputError(
                f"{spec.source} has no weights for {min(missing)}, which would be random. "
                "Choose a model that was trained to classify images."
            )
    files = list(folder.iterdir()) if folder.is_dir() else hub_files(place)
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    known: Any = {
        "class_names": names,
        "background": names[0] == "background" and len(names) == 1001,
    }
    if spec.size and spec.mean and spec.std:
        return Loaded(network, files=files, **known)
    return Loaded(
        network,
        files=files,
        published=True,
        **known,
        **_measured(load(transformers.AutoImageProcessor)),
    )


def _hugging_face_checkpoint(network: Any, spec: Spec) -> Any:
    """Transformers itself must read it, since it renames the keys that its files have."""
    weights = unwrapped(checkpoint_of(spec).weights, network.state_dict())
    network, report = type(network).from_pretrained(
        None, config=network.config, state_dict=weights, dtype="float32",
        output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    lacking = [*report["missing_keys"], *(f"a fitting {k}" for k, *_ in report["mismatched_keys"])]
    require_all_fit(sorted(lacking), sorted(report["unexpected_keys"]), checkpoint_path(spec))
    return network


def _measured(processor: Any) -> dict[str, Any]:
    """What a processor does to plain colours. Each kind has settings of its own to say it."""
    colours = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double().numpy()
    height, width = pixels.shape[-2:]
    black, white, red = pixels[..., height // 2, width // 2]
    std = 1 / (white - black)
    return {
        "size": (height, width),
        "mean": np.round(-black * std, 6).tolist(),
        "std": np.round(std, 6).tolist(),
        "bgr": bool((red - black).argmax() == 2),
    }
