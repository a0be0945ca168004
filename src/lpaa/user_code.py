"""Names from a user's own Python file, and a hash of that code."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lpaa.errors import InputError


def run_file(reference: str, use: Callable[[Any], Any]) -> Any:
    """Run the file of `file.py:name`, and return `use(name)`. It may import its neighbours."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    module_name = f"lpaa_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or not path.is_file():
        raise InputError(f"There is no file {file}.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        # Not `exec_module`, whose bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        if hasattr(module, name):
            return use(getattr(module, name))
    except (Exception, SystemExit) as error:  # the user's code, which may parse our arguments
        raise InputError(f"{reference} failed: {error!r:.200}.") from error
    finally:
        sys.path.remove(str(path.parent))
    raise InputError(f"{file} defines no {name!r}.")


def source_hash(kind: type) -> str | None:
    """Of a user's class, so that a run does not go on with changed code. None for a library's."""
    package = kind.__module__.partition(".")[0]
    if package in ("lpaa", "torch", "torchvision", "timm", "transformers"):
        return None
    try:
        # A script also holds the code that runs the attack, which may change freely.
        if package == "__main__":
            source = inspect.getsource(kind).encode()
        else:
            source = Path(inspect.getfile(kind)).read_bytes()
    except (OSError, TypeError):  # typed at a prompt
        return None
    return hashlib.sha256(source).hexdigest()
