"""Names from a user's own Python file, and a hash of that code."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lpaa.errors import InputError

_imported: set[str] = set()
"""The user's own modules that the last file imported."""


class Ran(NamedTuple):
    value: Any
    sha256: str
    """Of the file, and of the user's modules that it imported."""


def run_file(reference: str, use: Callable[[Any], Any]) -> Ran:
    """Run the file of `file.py:name`, and give `use(name)`. It may import its neighbours."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}.")
    module = ModuleType(f"lpaa_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    root = _root_of(path)
    module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
    sys.modules[module.__name__] = module
    while _imported:  # another file's neighbours may have the same names
        sys.modules.pop(_imported.pop(), None)
    places, before = [str(path.parent), str(root)], set(sys.modules)
    # Python's bytecode cache misses an edit that is made within the same second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path[:0] = places
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        value = use(getattr(module, name)) if hasattr(module, name) else None
    except (Exception, SystemExit) as error:  # the user's code, which may parse our arguments
        raise InputError(f"{reference} failed: {error!r:.200}.") from error
    finally:
        sys.dont_write_bytecode = writes_none
        for place in places:  # they stay, last, for an import inside a forward pass
            sys.path.remove(place)
            sys.path += [place] * (place not in sys.path)
        own = {n: f for n in sorted(sys.modules.keys() - before) if (f := _own_file(n, root))}
        _imported.update(own)
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name!r}.")
    sources = [each.read_bytes() for each in (path, *own.values()) if each.is_file()]
    return Ran(value, hashlib.sha256(b"\0".join(sources)).hexdigest())


def _root_of(path: Path) -> Path:
    """Where its imports start: above its package, or the working folder if it lies below that."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    is_below = root == path.parent and root.is_relative_to(Path.cwd())
    return Path.cwd() if is_below else root


def _own_file(name: str, root: Path) -> Path | None:
    """A module's file or folder, unless it is an installed library's."""
    known = getattr(sys.modules[name], "__dict__", {})
    place = known.get("__file__") or next(iter(known.get("__path__") or ()), None)
    if not isinstance(place, str) or name.partition(".")[0] == "lpaa":
        return None
    libraries = sys.prefix, sys.base_prefix
    is_library = "-packages" in place or any(place.startswith(f"{each}/lib") for each in libraries)
    path = Path(place)
    is_python = path.suffix == ".py" or path.is_dir()
    return path if is_python and path.is_relative_to(root) and not is_library else None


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
