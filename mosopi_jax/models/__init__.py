"""Policies, critics, and the networks, distributions and normalisers that they are made of."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, ["critics", "losses", "networks", "policies"]
)
