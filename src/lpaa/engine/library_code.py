"""Tell models that are all a library's code from those that may do anything."""

from collections.abc import Iterable
from functools import partialmethod
from inspect import isfunction
from operator import attrgetter

from torch import nn

_LIBRARIES = {"lpaa", "timm", "torch", "torchvision", "transformers"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

hooks_of = attrgetter(*_HOOKS)
_global_hooks_of = attrgetter(*(f"_global{name}" for name in _HOOKS))


def is_library_code(model: nn.Module, parts: Iterable[object] = ()) -> bool:
    """Whether no class, patch, hook or attribute, nor any of these parts, is a user's code."""
    if not are_built_in(parts) or any(_global_hooks_of(nn.modules.module)):
        return False
    modules = list(model.modules())
    classes = {base for kind in {*map(type, modules)} for base in kind.__mro__}
    members = (each for owner in (*classes, nn.functional) for each in vars(owner).values())
    return not any(map(_is_patch, members)) and not any(map(holds_functions, modules))


def are_built_in(parts: Iterable[object]) -> bool:
    return all(type(each).__module__.startswith("lpaa.") for each in parts)


def holds_functions(module: nn.Module) -> bool:
    attributes = filter(callable, vars(module).values())
    return any(hooks_of(module)) or not all(isinstance(each, type) for each in attributes)


def _is_patch(member: object) -> bool:
    if not isfunction(member):
        return isinstance(member, partialmethod)
    # Not by `__module__`, which a wrapper takes over from what it wraps.
    return str(member.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
