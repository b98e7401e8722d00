"""How likely is this agent to stay safe and reach its goal, and how far can you trust that number?

The public names are listed in ``__init__.pyi``. Each loads on first use, so importing the package costs
little more than importing Gymnasium.
"""

import lazy_loader

from safegym.envs.catalog import register_all

__version__ = "0.5.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_all()
