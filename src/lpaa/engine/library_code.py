"""Tell models that are all a library's code from those that may do anything."""

from collections.abc import Iterable
from functools import partial, partialmethod
from inspect import isbuiltin, isfunction, ismethod
from operator import attrgetter

from torch import nn

from lpaa.engine.callers_model import LIBRARIES, held_by, modules_of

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
    return not any(map(_is_patch, members)) and not any(map(_holds_code, modules))


def are_built_in(parts: Iterable[object]) -> bool:
    return all(type(each).__module__.startswith("lpaa.") for each in parts)


def holds_closures(model: nn.Module) -> bool:
    """Hooks or attributes that may know it, or be known, by other ways than their arguments."""
    own = set(map(id, modules_of(model)))
    return not all(_is_plain(each) or _is_usual_method(each, own) for each in functions_in(model))


def functions_in(model: nn.Module) -> list[object]:
    """What it holds that can be called, other than modules, and then its hooks."""
    modules = modules_of(model)
    held = [each for each in held_by(modules) if callable(each) and not isinstance(each, nn.Module)]
    registries = (registry for module in modules for registry in hooks_of(module))
    return held + [hook for registry in registries for hook in registry.values()]


def _holds_code(module: nn.Module) -> bool:
    return any(hooks_of(module)) or not all(map(_is_plain, filter(callable, vars(module).values())))


def _is_plain(function: object) -> bool:
    """A class, or a library's function that holds no other."""
    if isinstance(function, partial):
        held = function.func, *function.args, *function.keywords.values()
        return all(map(_is_plain, filter(callable, held)))
    if isfunction(function):
        return not (_is_patch(function) or function.__closure__)
    return isinstance(function, type) or isbuiltin(function)


def _is_usual_method(method: object, owners: set[int]) -> bool:
    """`deepcopy` binds it to a copy of its object."""
    if not ismethod(method) or id(method.__self__) not in owners:
        return False
    return getattr(type(method.__self__), method.__name__, None) is method.__func__


def _is_patch(member: object) -> bool:
    return is_users_function(member) or isinstance(member, partialmethod)


def is_users_function(each: object) -> bool:
    if not isfunction(each):
        return False
    # Not by `__module__`, which a wrapper takes over from what it wraps.
    return str(each.__globals__.get("__name__")).partition(".")[0] not in LIBRARIES
