"""The lowering rules. Every module here is one family of ops, and registers itself on import."""

import importlib
import pkgutil

from ktir.passes.torch_to_ktir.table import IDIOMS, OPS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

BUILT_IN = dict(OPS)
"""The records before any plugin has changed them."""
BUILT_IN_IDIOMS = {name: list(idioms) for name, idioms in IDIOMS.items()}
