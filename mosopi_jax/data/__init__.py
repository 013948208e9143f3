"""Training data: where it comes from, how it is explored for, and how the learner reads it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["exploration", "sources"])
