"""Parts from a user's own file."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path

from lpaa.attacks.part import Part
from lpaa.errors import InputError


def load_plugin(reference: str) -> object:
    """Run the file of `file.py:Name`, and return its Name: an instance, if that is a part class."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    module_name = f"lpaa_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or not path.is_file():
        raise InputError(f"There is no file {file}.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        # Not `exec_module`, whose bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        found = getattr(module, name, None)
        if isinstance(found, type) and issubclass(found, Part):
            found = found()
    except Exception as error:  # the user's code
        raise InputError(f"{reference} failed: {error!r:.200}.") from error
    if found is None:
        raise InputError(f"{file} defines no {name!r}.")
    return found


def source_hash(part: object) -> str | None:
    """Of a user's part, so that a run does not go on with changed code. None for our own."""
    kind = type(part)
    if kind.__module__.startswith("lpaa."):
        return None
    try:
        # A script also holds the code that runs the attack, which may change freely.
        is_script = kind.__module__ == "__main__"
        source = (
            inspect.getsource(kind).encode()
            if is_script
            else Path(inspect.getfile(kind)).read_bytes()
        )
    except (OSError, TypeError):  # typed at a prompt
        return None
    return hashlib.sha256(source).hexdigest()
