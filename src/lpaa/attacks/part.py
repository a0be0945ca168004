"""What all parts share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack


class Part:
    """A piece of an attack. As a frozen dataclass, its fields are the attack's settings."""

    def check(self, attack: "Attack") -> None:
        """Raise `InputError` if this part has no meaning beside the attack's others."""

    def partners_needed(self) -> int:
        """How many other images it mixes into one, from the attack's pool."""
        return 0
