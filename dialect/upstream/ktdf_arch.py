"""The one op of `ktdf_arch` that stands beside a kernel: the machine for IBM's scheduler."""

from torch_mlir import ir
from torch_mlir.dialects import ext

from ktir.dialect.bindings import verifier
from ktir.errors import Error


class KtdfArch(ext.Dialect, name="ktdf_arch"):
    pass


def _verify_device(op: ir.Operation) -> None:
    if op.parent.name != "builtin.module":
        raise Error("expects to be directly inside a module")
    if not all(isinstance(part, ir.StringAttr) for part in list(op.attributes["text"])[::2]):
        raise Error("expects every other part of its text to be a string")


class DeclarationOp(KtdfArch.Operation, name="device"):
    """A declaration that ktir keeps but does not read.

    `text` is what was written, as strings with the value of each alias between them.
    """

    text: ir.ArrayAttr

    verify_region_invariants = verifier(_verify_device)
