"""Adversarial images on disk, paired with their clean ones: our run folders, and other tools'."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lpaa.bench import preflight
from lpaa.bench.predict import read_ahead
from lpaa.data.dataset import Dataset, Item
from lpaa.data.files import file_hash
from lpaa.data.images import FITS, Reader, image_size
from lpaa.data.listing import Listing
from lpaa.data.numbering import from_base
from lpaa.data.run_folder import RunFolder, SavedImage, gradients_per_image, images_of
from lpaa.errors import InputError


@dataclass(frozen=True)
class SavedSet:
    data: Dataset
    """The clean files, and their labels."""
    files: dict[Path, Path]
    """The adversarial file of each clean one, in the same order."""
    about: dict[str, Any]
    fit: str = "crop"
    channels: int = 3
    classes: int | None = None
    surrogates: list[dict[str, Any]] = field(default_factory=list)
    are_originals: bool = False
    """Whether the clean files must still be brought to their adversarial files' size."""
    recorded: Dataset | None = None
    """A run's own labels, where `data` has others."""

    def require_recorded_labels(self) -> None:
        """Ask once `data`'s numbering is settled."""
        if self.recorded is None:
            return
        kinds = slice(2 if self.about["targeted"] else 1)
        then = {item.id: self.recorded.classes_of(item)[kinds] for item in self.recorded}
        if changed := [i.id for i in self.data if self.data.classes_of(i)[kinds] != then[i.id]]:
            raise InputError(
                f"{self.data.source} gives {len(changed)} of {len(then)} images, such as "
                f"{changed[0]}, other classes than they were attacked with. Give the same --labels "
                "and --classes, or leave out --clean. --force scores against the new classes."
            )

    def read_adversarial(self, path: Path) -> Tensor:
        return Reader(channels=self.channels)(path)

    def read_clean(self, path: Path) -> Tensor:
        size = image_size(self.files[path]) if self.are_originals else None
        return Reader(size, self.fit, self.channels)(path)

    def change(self, path: Path) -> Tensor:
        """In 8-bit levels."""
        clean, adversarial = self.read_clean(path), self.read_adversarial(self.files[path])
        if clean.shape != adversarial.shape:
            raise InputError(f"{self.files[path]} and its clean image differ in size.")
        return adversarial.float() - clean


def from_run(run: RunFolder, manifest: dict[str, Any], clean: Dataset | None = None) -> SavedSet:
    chunks, settings = run.chunks(), manifest["settings"]
    images, attack = list(images_of(chunks).values()), settings["attack"]
    if not images:
        raise InputError(f"{run.path} has no finished images yet. Run its attack again to go on.")
    originals = {item.id: item.path for item in clean or ()}
    items = []
    for image in images:
        if clean is None:
            for file in run.missing_files(image):
                raise InputError(f"{file} is missing. Run its attack again, which remakes it.")
        elif image.id not in originals:
            raise InputError(f"{clean.source} has no image {image.id}, which {run.path} holds.")
        file = originals.get(image.id) or run.clean_file(image.id)
        target = None if image.target is None else str(image.target)
        items.append(Item(image.id, str(file), str(image.label), target))
    source = manifest["data"]
    numbering = {
        "labels": source.get("summary", f"Classes are counted from {source['base']}"),
        "label_base": source["base"],
    }
    names = {name for item in items for name in (item.label, item.target) if name}
    labelled = not settings.get("unlabelled")
    ways = (from_base(0, names),) if labelled else ()
    data = Dataset(
        tuple(items), tuple(items), run.path / "labels.csv", "Run", ways, is_settled=True
    )
    recorded = None
    if clean is not None and clean.is_labelled:
        recorded = data if labelled else None
        data, labelled, numbering = clean.only(set(data.ids)), True, {}
        # These few images may not show which reading is right, so the run's own comes first.
        then = {image.id: image.label for image in images}
        readings = sorted(
            data.numberings,
            key=lambda way: any(way.classes[item.label or ""] != then[item.id] for item in data),
        )
        data = replace(data, all_items=data.items, numberings=tuple(readings))
    fingerprints = manifest.get("fingerprints", [])
    saved = SavedSet(
        data,
        {item.path: run.adversarial_file(item.id) for item in data},
        {
            "attack": attack["name"],
            "eps": attack["eps"],
            "norm": attack["norm"],
            "targeted": attack["objective"]["targeted"],
            "images_planned": manifest["images_planned"],
            "gradients_per_image": gradients_per_image(chunks),
            **numbering,
        },
        settings["fit"],
        settings.get("channels", 3),
        manifest["classes"] if labelled else None,
        [
            each | {"fingerprint": fingerprints[at] if fingerprints else []}
            for at, each in enumerate(settings["surrogates"])
        ],
        are_originals=clean is not None,
        recorded=recorded,
    )
    if clean is not None:
        _require_same_originals(saved, run, images_of(chunks))
    return saved


def _require_same_originals(
    saved: SavedSet, run: RunFolder, attacked: Mapping[str, SavedImage]
) -> None:
    """The same bytes, or else the same pixels."""
    preflight.check_present(saved.data)
    for item in saved.data:
        if file_hash(item.file) == attacked[item.id].source_sha256:
            continue
        if not (kept := run.clean_file(item.id)).is_file():
            raise InputError(
                f"{item.path} has changed since {run.path} was made from it, and there is no "
                f"{kept} to compare it with. Give the files as they were."
            )
        if not saved.read_clean(item.path).equal(saved.read_adversarial(kept)):
            raise InputError(
                f"{item.path} is not the image that {run.path} was made from. Give those, or "
                "leave out --clean."
            )


def from_other_tool(
    folder: Path, clean: Dataset, *, targeted: bool, fit: str | None = None, whole: bool = True
) -> SavedSet:
    """Files go with the clean images of their names. With `whole`, each must have one."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    place = folder / "images" if (folder / "images").is_dir() else folder
    listing, found = Listing(place), {}
    for item in clean:
        try:
            if file := listing.find(item.id + item.path.suffix):
                found[item] = file
        except InputError as error:
            raise InputError(f"In {place}, {error}.") from None
    for file, uses in Counter(found.values()).items():
        if uses > 1:
            raise InputError(
                f"{place / file} may be any of {uses} clean images. Keep their folders."
            )
    strays = sorted(set(listing.files) - set(found.values()))
    if not found or (strays and whole):
        example = f", such as {strays[0]}" if strays else ""
        raise InputError(
            f"{place} has {len(strays)} images with no namesake in {clean.source}{example}, and "
            f"{len(found)} with one. Give the data that they were made from."
        )
    data = replace(clean, items=tuple(found), all_items=tuple(found))
    preflight.check_present(data)
    if targeted:
        data.require_targets()
    about = {
        "attack": folder.absolute().name,
        "eps": None,
        "norm": None,
        "targeted": targeted,
        "images_planned": len(clean),
        "gradients_per_image": None,
    }
    files = {item.path: place / file for item, file in found.items()}
    ways = [
        SavedSet(data, files, about, each, are_originals=True) for each in ([fit] if fit else FITS)
    ]
    return ways[0] if fit else _nearest(ways)


def _nearest(ways: list[SavedSet]) -> SavedSet:
    """Tools crop or stretch, and the images that differ in shape show which."""
    files = ways[0].files

    def is_reshaped(path: Path) -> bool:
        (height, width), (new_height, new_width) = image_size(path), image_size(files[path])
        return height * new_width != width * new_height

    telling = [
        path for path, tells in zip(files, read_ahead(is_reshaped, files), strict=True) if tells
    ]
    return min(ways, key=lambda way: sum(way.change(path).abs().mean() for path in telling[:8]))
