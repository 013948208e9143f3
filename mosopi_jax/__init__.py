"""Modified Soft Policy Iteration: any softened greedy step with any partial evaluation."""

import lazy_loader

# Names are listed in __init__.pyi and imported on first use, so the command line starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
