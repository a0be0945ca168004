"""The one error that blames the input, and the checks on settings that raise it."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class InputError(ValueError):
    """A user's mistake. The message names the cause and the cure."""


def require_count(name: str, value: object, *, least: int = 1, most: float = math.inf) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number, {_span(least, most)}; got {value!r}.")


def require_number(name: str, value: object, *, least: float = 0, most: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (math.isfinite(number := float(value)) and least <= number <= most):  # type: ignore[arg-type]
        raise InputError(f"{name} must be a number, {_span(least, most)}; got {value!r}.")


def _span(least: float, most: float) -> str:
    return f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"


def require_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false; got {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_known(owner: str, settings: Iterable[str], known: Collection[str]) -> None:
    for name in settings:
        if name not in known:
            raise InputError(f"{owner} has no setting {name!r}. It takes: {', '.join(known)}.")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. In lpaa's folder, run: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
