"""What the libraries of pretrained models have in common."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lpaa.errors import InputError, first_line
from lpaa.models.specs import Spec


def downloaded(spec: Spec, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # each hub client has errors of its own
        raise InputError(
            f"Could not load {spec.source}: {first_line(error)}. Check the name. The first use "
            "of a model needs a connection; without one, give its file as checkpoint=."
        ) from error


def hub_files(repository: str) -> list[Path]:
    """The cached files, and the pointer that moves when a newer revision is fetched."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    pointer = folder / "refs" / "main"
    if not pointer.is_file():
        return []
    return [pointer, *(folder / "snapshots" / pointer.read_text().strip()).iterdir()]


def did_you_mean(name: str, known: Iterable[str], example: str) -> str:
    close = get_close_matches(name, known, n=3, cutoff=0.5)
    return f"Did you mean {', '.join(close)}?" if close else f"An example is {example}."
