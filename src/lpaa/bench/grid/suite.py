"""The suite file, checked. See docs/bench.md."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lpaa.data.tables import read_text
from lpaa.errors import InputError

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
    surrogate: Names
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


def built_in_names() -> list[str]:
    return sorted(file.stem for file in BUILT_IN.glob("*.toml"))


def load_suite(suite: str | Path | Mapping[str, Any]) -> tuple[Suite, Path]:
    """The suite, and the folder from which its relative paths start."""
    if isinstance(suite, Mapping):
        return _checked(dict(suite), "The suite"), Path.cwd()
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
    return _checked({"title": path.stem} | values, str(suite)), path.parent.absolute()


def _checked(values: dict[str, Any], name: str) -> Suite:
    try:
        return Suite.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{name}: {' '.join(map(_mistake, error.errors()[:5]))}") from None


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
