"""The suite file, checked. See docs/bench.md."""

import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lpaa.data.tables import read_text
from lpaa.errors import InputError
from lpaa.models.specs import Spec

BUILT_IN = Path(__file__).parent / "suites"


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


_OneOrMore = BeforeValidator(_listed)
Names = Annotated[list[str], _OneOrMore]
Count = Annotated[int, Field(gt=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Folder(_Table):
    """Adversarial images that another tool made."""

    path: str
    label: str | None = None
    surrogate: Annotated[Names, Field(min_length=1)]
    eps: str | float | None = None
    targeted: bool = False
    fit: Literal["crop", "stretch"] | None = None
    gradients: Annotated[float, Field(ge=0)] | None = None


class Suite(_Table):
    title: str = ""
    description: str = ""
    attacks: Names = []
    surrogates: Annotated[list[Names], _OneOrMore] = []
    """An inner list is an ensemble."""
    targets: Names = []
    defenses: Names = ["none"]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], _OneOrMore, Field(min_length=1)] = [0]
    eps: Annotated[list[Any], _OneOrMore, Field(min_length=1)] = [None]
    norm: Literal["linf", "l2"] | None = None
    targeted: bool | None = None
    limit: Count | None = None
    size: int | str | None = None
    fit: Literal["crop", "stretch"] = "crop"
    precision: str = "auto"
    reference: str | None = None
    """The attack that the others are tested against. Default: the first."""
    images_per_unit: Count | None = None
    settings: dict[str, dict[str, Any]] = {}
    sweeps: dict[str, dict[str, Any]] = {}
    groups: dict[str, Names] = {}
    folders: list[Folder] = []
    _folder: Path = Path()
    _typed: frozenset[str] = frozenset()
    """Names that replaced the file's. Their paths start from the working folder."""

    def start_of(self, name: str) -> Path:
        return Path.cwd() if name in self._typed else self._folder

    def spec(self, name: str) -> Spec:
        return Spec.parse(name).below(self.start_of(name))

    def replaced(self, **lists: Sequence[str] | None) -> Self:
        """With other attacks, surrogates, targets or defenses, and nothing of the old ones."""
        given = {kind: _listed(names) for kind, names in lists.items() if names}
        checked = _checked(given, "Give names, as in a suite file", Path.cwd())
        suite = self.model_copy(update={kind: getattr(checked, kind) for kind in given})
        typed = (_listed(each) for names in given.values() for each in names)
        suite._typed = frozenset(name for names in typed for name in names)
        gone = {*self.attacks} - {*suite.attacks}
        suite.settings = {k: v for k, v in self.settings.items() if k not in gone}
        suite.sweeps = {k: v for k, v in self.sweeps.items() if k not in gone}
        if any(f"{self.reference} ".startswith(f"{label} ") for label in gone):
            suite.reference = None
        gone = {*self.targets, *self.defenses} - {*suite.targets, *suite.defenses}
        suite.groups = {k: [m for m in v if m not in gone] for k, v in self.groups.items()}
        return suite


def built_in_names() -> list[str]:
    return sorted(file.stem for file in BUILT_IN.glob("*.toml"))


def load_suite(suite: str | Path | Mapping[str, Any]) -> Suite:
    if isinstance(suite, Mapping):
        return _checked(dict(suite), "The suite", Path.cwd())
    path = Path(suite).expanduser()
    if not path.is_file():
        if str(suite) not in built_in_names():
            raise InputError(
                f"There is no suite file {suite}. Built in are: {', '.join(built_in_names())}."
            )
        path = BUILT_IN / f"{suite}.toml"
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Names and fractions need straight quotes, as in "
            'eps = "16/255".'
        ) from None
    return _checked({"title": path.stem} | values, str(suite), path.parent.absolute())


def _checked(values: dict[str, Any], name: str, folder: Path) -> Suite:
    try:
        suite = Suite.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{name}: {' '.join(map(_mistake, error.errors()[:5]))}") from None
    suite._folder = folder
    return suite


def _mistake(error: Any) -> str:
    place = ".".join(str(part) for part in error["loc"] if part not in ("int", "str", "float"))
    if error["type"] == "missing":
        return f"{place} is missing."
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg'].lower()}; got {error['input']!r:.60}."
    known = (Folder if error["loc"][0] == "folders" else Suite).model_fields
    close = get_close_matches(error["loc"][-1], known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
    return f"There is no key {place}. {hint}"
