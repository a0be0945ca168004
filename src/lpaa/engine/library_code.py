"""Tell models that are all a library's code from those that may do anything."""

from collections.abc import Iterable
from inspect import isfunction
from operator import attrgetter

from torch import nn

_LIBRARIES = {"lpaa", "timm", "torch", "torchvision", "transformers"}

hooks_of = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def is_library_code(model: nn.Module, derivatives: Iterable[object] = ()) -> bool:
    """Whether no class, patched method, hook, attribute or derivative brings in a user's code."""
    if not all(type(each).__module__.startswith("lpaa.") for each in derivatives):
        return False
    modules = list(model.modules())
    classes = {base for kind in {*map(type, modules)} for base in kind.__mro__}
    methods = (each for kind in classes for each in vars(kind).values() if isfunction(each))
    # Not by `__module__`, which a wrapper takes over from what it wraps.
    packages = {str(each.__globals__.get("__name__")).partition(".")[0] for each in methods}
    return packages <= _LIBRARIES and not any(map(_holds_functions, modules))


def _holds_functions(module: nn.Module) -> bool:
    attributes = filter(callable, vars(module).values())
    return any(hooks_of(module)) or not all(isinstance(each, type) for each in attributes)
