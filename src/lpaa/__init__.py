"""Measure how well adversarial images transfer to classifiers they never saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lpaa.attacks.attack import Attack as Attack
    from lpaa.attacks.derivatives import SmoothReLU as SmoothReLU
    from lpaa.attacks.inits import GMIPI as GMIPI
    from lpaa.attacks.inits import LPAPI as LPAPI
    from lpaa.attacks.inits import PI as PI
    from lpaa.attacks.inits import RandomInit as RandomInit
    from lpaa.attacks.objectives import CrossEntropy as CrossEntropy
    from lpaa.attacks.recipes import DIM as DIM
    from lpaa.attacks.recipes import GMI as GMI
    from lpaa.attacks.recipes import IFGSM as IFGSM
    from lpaa.attacks.recipes import LPAA as LPAA
    from lpaa.attacks.recipes import MIFGSM as MIFGSM
    from lpaa.attacks.registry import get_attack as get_attack
    from lpaa.attacks.samplers import LPA as LPA
    from lpaa.attacks.views import View as View
    from lpaa.bench.runner import run_attack as run_attack
    from lpaa.bench.scoring import score as score
    from lpaa.data.dataset import load_data as load_data
    from lpaa.errors import InputError as InputError
    from lpaa.models.loading import load_model as load_model

__version__ = "0.1.0"

# Imported on first use, so that `lpaa --help` does not wait for PyTorch.
_EXPORTS = {
    "attacks.attack": ["Attack"],
    "attacks.derivatives": ["SmoothReLU"],
    "attacks.inits": ["GMIPI", "LPAPI", "PI", "RandomInit"],
    "attacks.objectives": ["CrossEntropy"],
    "attacks.recipes": ["DIM", "GMI", "IFGSM", "LPAA", "MIFGSM"],
    "attacks.registry": ["get_attack"],
    "attacks.samplers": ["LPA"],
    "attacks.views": ["View"],
    "bench.runner": ["run_attack"],
    "bench.scoring": ["score"],
    "data.dataset": ["load_data"],
    "errors": ["InputError"],
    "models.loading": ["load_model"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lpaa' has no attribute {name!r}")
    return getattr(import_module(f"lpaa.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
