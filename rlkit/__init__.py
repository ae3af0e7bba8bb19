"""Reinforcement learning on language models, in small parts.

Names load on first use, so that ``rlkit --help`` and a wrong flag do not wait for torch. ``__init__.pyi`` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
