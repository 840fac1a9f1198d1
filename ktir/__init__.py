"""An MLIR compiler and simulator for IBM's Spyre accelerator."""

import pkgutil

# Lets an installed wheel supply ktir.dialect and its siblings inside a checkout.
__path__ = pkgutil.extend_path(__path__, __name__)

from ktir.errors import CheckError, Error, UnsupportedError

__all__ = ["CheckError", "Error", "UnsupportedError"]
