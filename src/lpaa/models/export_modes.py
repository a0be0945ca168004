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


def require_no_fixed_drops(nodes: list[Node]) -> None:
    """Stochastic depth, and some dropout, is recorded as bare draws that no argument turns off."""
    for node in nodes:
        about = node.get("metadata", {})
        origin = about.get("nn_module_stack", "").rpartition(".")[2] + about.get("torch_fn", "")
        is_draw = re.search(r"\.(bernoulli|rand)", node["target"])
        if is_draw and re.search("dropout|droppath|dropblock|stochasticdepth", origin.lower()):
            raise InputError(
                "it was exported in train mode, with dropout or stochastic depth that cannot be "
                "switched off. Call eval() on the model, and export it again"
            )
