"""Plan an audit as a grid, and run it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lpaa.attacks.objectives import Objective
from lpaa.bench import accuracy, preflight
from lpaa.bench.audit import heads
from lpaa.bench.audit.effort import WHITE_BOX_STEPS, effort_for, operations
from lpaa.bench.audit.split import in_turns, split
from lpaa.bench.grid.entries import Entry
from lpaa.bench.grid.inputs import Inputs
from lpaa.bench.grid.plan import plan_for
from lpaa.bench.grid.run import carry_out
from lpaa.bench.grid.store import Store
from lpaa.bench.grid.suite import Suite
from lpaa.bench.grid.workbench import ModelRef, Workbench
from lpaa.bench.predict import predict
from lpaa.bench.report.write import write_results
from lpaa.bench.trial import FEWEST_TO_REFUSE
from lpaa.data.dataset import Dataset
from lpaa.data.files import key_of, read_json
from lpaa.data.images import Reader, image_size
from lpaa.data.layouts import load_data
from lpaa.engine.callers_model import placement_of
from lpaa.engine.stand_in import StandIn
from lpaa.errors import InputError, require_number
from lpaa.models.classifier import name_of
from lpaa.models.devices import resolve_device
from lpaa.models.identity import is_same_network
from lpaa.models.inspected import Inspected, require_same_classes
from lpaa.models.loading import Model, Models, load_model
from lpaa.models.specs import Spec, parse_size

log = logging.getLogger("lpaa")

BACKBONES = ("resnet50.tv_in1k", "swin_tiny_patch4_window7_224.ms_in1k")
LEVELS = (2, 4, 8, 16)
# One draw of resize-and-pad, as a deployed step would take.
DEFENSES = ("none", "bit", "jpeg", "resize-pad:votes=1")


def audit(
    model: Model,
    data: Dataset | str | Path,
    out: str | Path,
    *,
    surrogates: Models = (),
    minutes: float = 10,
    size: int | str | None = None,
    fit: str = "crop",
    force: bool = False,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Do what `lpaa audit` does, and return `audit.json`. Called again, it goes on.

    Without `surrogates`, they are made from public backbones and a part of the images.
    """
    require_number("minutes", minutes)
    data, store = data if isinstance(data, Dataset) else load_data(data), Store(out)
    if not data.is_labelled:
        raise InputError(
            f"An audit needs labels. Put the images of {data.source} in class folders."
        )
    if len(data) < FEWEST_TO_REFUSE:
        raise InputError(
            f"{data.source} has {len(data)} images, too few for an answer. An audit needs "
            f"{FEWEST_TO_REFUSE} in all, and 20 per class always do."
        )
    store.check_usable(for_audit=True)
    preflight.check_present(data)
    bench = Workbench(resolve_device(device))
    with ExitStack() as loans:
        try:
            whole = _Audit(model, data, store, bench, loans, size, fit, force)
            whole.run(surrogates, minutes, progress)
        finally:
            bench.release()
    write_results(store)
    return read_json(store.path / "audit.json")


class _Audit:
    def __init__(
        self, model: Model, data: Dataset, store: Store, bench: Workbench, loans: ExitStack,
        size: int | str | None, fit: str, force: bool,
    ) -> None:  # fmt: skip
        self.store, self.bench, self.loans, self.force = store, bench, loans, force
        if size == "native":
            raise InputError("An audit attacks all images at one size. Pass --size N.")
        self.probe_size = (
            image_size(data.items[0].path) if size is None else parse_size("size", size)
        )
        self.spec = self._spec(model)
        self.model = self._inspected(self.spec)
        attacked = preflight.attacked_size(size, self.model.size, self.model.name, data)
        self.read = Reader(attacked, fit, 1 if self.model.shape[0] == 1 else 3)
        self.data = accuracy.settled(data, self.model, self.read, force=force)

    def _spec(self, model: Model) -> Spec:
        if not isinstance(model, nn.Module):
            return Spec.parse(str(model))
        spec = Spec(f"module {id(model)}", name=name_of(model).replace(",", " "))
        # A stand-in, because the bench moves its models between devices.
        frozen = self.loans.enter_context(StandIn(model, torch.float32).held())
        if placement_of(frozen)[1] == torch.float64:
            frozen.float()
        self.bench.kept(spec, lambda: load_model(frozen, name=spec.name))
        return spec

    def _inspected(self, spec: Spec) -> Inspected:
        return self.bench.use((ModelRef(spec, self.probe_size),))[0]

    def _accuracy(self, spec: Spec, data: Dataset) -> float:
        classes = predict(self._inspected(spec), [item.path for item in data], self.read).classes
        return float((classes == data.labels.numpy()).mean())

    def run(self, brought: Models, minutes: float, progress: bool) -> None:
        specs, fitted, rest = self._surrogates([brought] if isinstance(brought, Model) else brought)
        has_gradients = self._has_gradients()
        sets = len(LEVELS) * (2 + has_gradients)
        white_box = has_gradients * len(LEVELS) * WHITE_BOX_STEPS
        effort = effort_for(
            minutes, len(rest), self.bench.device,
            audited=operations(self._inspected(self.spec)),
            audited_passes=(1 + sets) * len(DEFENSES) + white_box,
            surrogates=[operations(self._inspected(spec)) for spec in specs],
            budgets=len(LEVELS),
        )  # fmt: skip
        rest = rest[: effort.images]
        accuracies = {spec: self._accuracy(spec, rest) for spec in specs}
        for spec, share in accuracies.items():
            log.info("%s gets %.0f%% of the images right.", self._inspected(spec).name, 100 * share)
        suite = Suite(
            title=f"Audit of {self.model.name}", targets=[str(self.spec)], defenses=[*DEFENSES]
        )
        entries = [*self._entries(tuple(specs), effort.steps, has_gradients)]
        inputs = Inputs(rest, self.store, self.bench, force=self.force, **vars(self.read))
        plan = plan_for(suite, entries, inputs)
        plan.grid["class_names"] = accuracy.class_names(self.model) or plan.grid["class_names"]
        plan.grid["audit"] = {
            "model": self.model.name,
            "classes": self.model.classes,
            "images_for_surrogates": fitted,
            "surrogates": [
                {"name": self._inspected(s).name, "accuracy": a} for s, a in accuracies.items()
            ],
        }
        carry_out(plan, self.store, self.bench, progress=progress)

    def _surrogates(self, brought: Sequence[Model]) -> tuple[list[Spec], int, Dataset]:
        """Also how many images they were fitted on, and the images that are left to attack."""
        everything = in_turns(self.data)
        if specs := list(map(self._spec, brought)):
            for surrogate in map(self._inspected, specs):
                require_same_classes(
                    surrogate.name, surrogate.classes, self.model.classes, self.model.name
                )
                if is_same_network(surrogate.identity, self.model.identity):
                    raise InputError(
                        f"{surrogate.name} is the audited model. Choose another surrogate."
                    )
            return specs, 0, everything
        if self.model.classes == 1000:
            specs = [Spec(name) for name in BACKBONES]
            specs = [
                s
                for s in specs
                if not is_same_network(self._inspected(s).identity, self.model.identity)
            ]
            # Another 1,000 classes would be at chance.
            if self._accuracy(specs[0], everything[:FEWEST_TO_REFUSE]) > 0.2:
                return specs, 0, everything
        fitted, rest = split(self.data)
        return [self._with_head(name, fitted) for name in BACKBONES], len(fitted), rest

    def _with_head(self, backbone: str, data: Dataset) -> Spec:
        hashes = [self.store.memo.file_hash(item.file) for item in data]
        key = key_of(hashes, data.labels.tolist(), self.model.classes, vars(self.read))
        file = self.store.path / ".surrogates" / f"{backbone}-{key}.safetensors"
        if not file.is_file():
            log.info("Fitting a head for %s on %d images.", backbone, len(data))
            self.bench.release()
            heads.save_surrogate(
                backbone, data, self.model.classes, self.read, self.bench.device, file
            )
        return Spec(backbone, checkpoint=str(file), name=f"{backbone} with a fitted head")

    def _has_gradients(self) -> bool:
        try:
            models = [self._inspected(self.spec)]
            preflight.check_gradients_of(models, Objective(), self.data, self.read)
        except InputError as error:
            cause = f" {error}" if error.__cause__ else ""
            log.info(
                "%s gives no gradients, so there is no white-box attack.%s", self.model.name, cause
            )
            return False
        return True

    def _entries(
        self, surrogates: tuple[Spec, ...], steps: int, white_box: bool
    ) -> Iterator[Entry]:
        for eps in (levels / 255 for levels in reversed(LEVELS)):
            yield Entry("noise", "noise", {"eps": eps}, surrogates[:1])
            yield Entry("transfer", "sprint", {"eps": eps, "gradients": steps}, surrogates)
            if white_box:
                settings = {"eps": eps, "steps": WHITE_BOX_STEPS, "alpha": eps / 4}
                yield Entry("white_box", "mifgsm", settings, (self.spec,))
