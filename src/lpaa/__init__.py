"""Measure how well adversarial images transfer to classifiers they never saw."""

import lazy_loader

__version__ = "0.17.0"

# The names of `__init__.pyi`, imported on first use, so that `lpaa --help` does not load PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
