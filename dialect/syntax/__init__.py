"""Our text syntax and upstream KTIR's, which dialects defined in Python cannot declare to MLIR."""

from ktir.dialect.syntax.arguments import argument_names
from ktir.dialect.syntax.df16 import with_df16
from ktir.dialect.syntax.ktir_printer import print_pretty
from ktir.dialect.syntax.printer import print_upstream
from ktir.dialect.syntax.reader import read_text, read_upstream

__all__ = [
    "argument_names",
    "print_pretty",
    "print_upstream",
    "read_text",
    "read_upstream",
    "with_df16",
]
