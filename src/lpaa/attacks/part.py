"""What all parts share."""

from typing import TYPE_CHECKING

from torch import Tensor

from lpaa.errors import InputError

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class Part:
    """A piece of an attack. As a frozen dataclass, its fields are the attack's settings."""

    def check(self, attack: "Attack") -> None:
        """Raise `InputError` if this part has no meaning beside the attack's others."""

    def partners_needed(self) -> int:
        """How many other images it mixes into one, from the attack's pool."""
        return 0


def require_parts(slot: str, parts: object, kind: type[Part]) -> None:
    if not isinstance(parts, tuple | list):
        raise InputError(f"{slot} must be a tuple, even of one part; got {parts!r:.60}.")
    for part in parts:
        if not isinstance(part, kind):
            raise InputError(f"{slot} takes an instance of lpaa.{kind.__name__}; got {part!r:.60}.")


def tensor_from(part: Part, result: object, like: Tensor) -> Tensor:
    """What a part returned, in the dtype and on the device of `like`."""
    if not isinstance(result, Tensor):
        raise InputError(f"{type(part).__name__} must give a tensor; got {type(result).__name__}.")
    return result.to(like)


def per_image(part: Part, result: object, images: Tensor, *, may_share: bool = False) -> Tensor:
    """In the images' shape. Unless they `may_share`, no image's result is spread over others."""
    tensor = tensor_from(part, result, images)
    if tensor.shape == images.shape:
        return tensor
    sizes = zip(reversed(tensor.shape), reversed(images.shape), strict=False)
    spreads = tensor.ndim <= images.ndim and all(size in (1, wanted) for size, wanted in sizes)
    if not (spreads and (may_share or tensor.shape[:-3] == images.shape[:1])):
        raise InputError(
            f"{type(part).__name__} must give one result per image, of shape "
            f"{tuple(images.shape)}; got {tuple(tensor.shape)}."
        )
    return tensor.expand_as(images).contiguous()
