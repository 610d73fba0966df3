"""Multi-agent reinforcement learning with temporal-logic goals, in JAX.

The names in `__init__.pyi` are the public interface. Everything else may change between releases.
"""

import lazy_loader

# Each name is imported on first use, so that the command is in charge before JAX loads.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
