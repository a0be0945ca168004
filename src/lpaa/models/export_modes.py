"""A `.pt2` file keeps the mode that it was exported in, and must run as in eval mode."""

import re
from typing import Any

from lpaa.errors import InputError

Node = dict[str, Any]

_IN_EVAL_MODE = {"training": False, "train": False, "use_input_stats": False, "dropout_p": 0.0}


def eval_arguments(node: Node) -> dict[str, Any]:
    """A norm with no running statistics takes its input's in either mode."""
    return {} if lacks_statistics(node) else _IN_EVAL_MODE


def lacks_statistics(node: Node) -> bool:
    if not re.search("(batch|instance)_norm", node["target"]):
        return False
    kept = (each["arg"] for each in node["inputs"] if each["name"] == "running_mean")
    return not any("as_tensor" in each for each in kept)


def require_no_fixed_drops(graph: dict[str, Any]) -> None:
    """Stochastic depth, and some dropout, is recorded as bare draws that no argument turns off."""
    draws = [node for node in graph["nodes"] if re.search(r"\.(bernoulli|rand)", node["target"])]
    is_training = any(map(_is_training, graph["nodes"]))
    if any(is_training or _is_a_drop(draw, graph["tensor_values"]) for draw in draws):
        raise InputError(
            "it was exported in train mode, with dropout, stochastic depth or noise that cannot "
            "be switched off. Call eval() on the model, and export it again"
        )


def _is_training(node: Node) -> bool:
    flags = (each["arg"] for each in node["inputs"] if each["name"] in ("train", "training"))
    return {"as_bool": True} in flags and not lacks_statistics(node)


def _is_a_drop(draw: Node, tensors: dict[str, Any]) -> bool:
    """By the layer that made it, or since it tosses one coin for each image."""
    about = draw.get("metadata", {})
    origin = about.get("nn_module_stack", "").rpartition(".")[2] + about.get("torch_fn", "")
    if re.search("dropout|droppath|dropblock|stochasticdepth", origin.lower()):
        return True
    sizes = tensors[draw["outputs"][0]["as_tensor"]["name"]]["sizes"]
    return "bernoulli" in draw["target"] and all(size == {"as_int": 1} for size in sizes[1:])
