"""A module's own `train` or `eval` may be a switch that does more, or no switch at all."""

from inspect import signature

from torch import nn

from lpaa.engine.callers_model import networks_in
from lpaa.engine.state import must_surface

_MAY_STAY_ON = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm


def needs_own_switch(module: nn.Module) -> bool:
    """One that is all in eval mode already runs as its user left it."""
    return _has_own_switch(module) and any(each.training for each in module.modules())


def _has_own_switch(module: nn.Module) -> bool:
    train, evaluate = (getattr(each, "__func__", None) for each in (module.train, module.eval))
    return train is not nn.Module.train or evaluate is not nn.Module.eval


def switch_to_eval(model: nn.Module) -> None:
    for network in networks_in(model):
        _switch(network)


def _switch(module: nn.Module) -> None:
    """A wrapper's `eval` would not reach its network's own."""
    if not _has_own_switch(module):
        module.training = False
        for child in module.children():
            _switch(child)
    elif needs_own_switch(module) and not _obeys(module):
        for each in module.modules():
            each.training = False


def _obeys(module: nn.Module) -> bool:
    try:
        is_evaluation_loop = bool(signature(module.eval).parameters)
        module.train(False) if is_evaluation_loop else module.eval()
    except Exception as error:  # the user's code
        if must_surface(error):
            raise
        return False
    return not module.training or isinstance(module, _MAY_STAY_ON)
