"""Passes that are one local rewrite, which MLIR's pattern drivers apply."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

from torch_mlir import ir, rewrite

from ktir.compute import Compute
from ktir.dialect.bindings import foreign_attributes
from ktir.dialect.compute import create_compute, operands_of
from ktir.dialect.layers import device_functions
from ktir.dialect.ops import ComputeOp
from ktir.dialect.regions import erase_empty_groups
from ktir.errors import Error
from ktir.opfuncs import OPFUNCS, Kind, OpFunc
from ktir.passes.framework.base import Pass
from ktir.passes.framework.registry import name_of

Rewriter: TypeAlias = rewrite.PatternRewriter


class Pattern(Pass):
    """A pass that offers `rewrite` each op whose class or name is among its `roots`."""

    roots: ClassVar[tuple[type[ir.OpView] | str, ...]] = (ComputeOp,)
    greedy: ClassVar[bool] = True
    """Whether to go on until nothing matches, erasing unused ops on the way, or to walk once."""

    @abstractmethod
    def rewrite(self, op: Any, rewriter: Rewriter) -> bool | None:
        """Rewrite an op and return True, or leave everything as it is."""

    @staticmethod
    def inputs_of(value: ir.Value, opfunc: str) -> list[ir.Value]:
        """Returns `[a, b]` if `value[i, j]` is `opfunc(a[i, j], b[i, j])`, and otherwise `[]`."""
        op = producer(value)
        if op is None or op.compute.opfunc is not _pointwise(opfunc):
            return []
        compute, inputs = op.compute, list(op.operands)
        is_plain = compute.inputs == (compute.result,) * len(inputs)
        return inputs if is_plain and all(x.type.shape == value.type.shape for x in inputs) else []

    @staticmethod
    def replace(
        op: ComputeOp,
        rewriter: Rewriter,
        opfunc: str,
        inputs: Sequence[ir.Value],
        *constants: float,
    ) -> bool:
        """Make an op that `inputs_of` has matched apply another OpFunc, to inputs of its shape."""
        maps, numbers = (op.compute.result,) * len(inputs), tuple(map(float, constants))
        compute = replace(op.compute, opfunc=_pointwise(opfunc), inputs=maps, constants=numbers)
        replace_compute(rewriter, op, compute, inputs)
        return True

    def finish(self, module: ir.Operation) -> None:
        """Runs afterwards, if anything was rewritten."""

    def run(self, module: ir.Operation) -> None:
        patterns, rewrites = rewrite.RewritePatternSet(), 0
        failures: list[BaseException] = []

        def fails(op: ir.OpView, rewriter: Rewriter) -> bool:
            nonlocal rewrites
            try:
                with rewriter.ip, op.location:
                    matched = not failures and bool(self.rewrite(op, rewriter))
            except BaseException as failure:  # MLIR's C++ frames do not unwind cleanly
                failures.append(failure)
                return True
            rewrites += matched
            return not matched

        for root in self.roots:
            patterns.add(root, fails)
        frozen = patterns.freeze()
        if self.greedy:
            config = rewrite.GreedyRewriteConfig()
            config.enable_folding = config.enable_constant_cse = False
            config.use_top_down_traversal = True
            try:
                for function in device_functions(module):
                    rewrite.apply_patterns_and_fold_greedily(function, frozen, config)
            except RuntimeError:
                sweeps = config.max_iterations
                failures.append(Error(f"{name_of(self)} still matches after {sweeps} sweeps"))
        else:
            rewrite.walk_and_apply_patterns(module, frozen)
        if failures:
            raise failures[0]
        for function in device_functions(module) if self.greedy or rewrites else ():
            erase_empty_groups(function)
        if rewrites:
            self.finish(module)


def _pointwise(name: str) -> OpFunc:
    if name not in OPFUNCS or OPFUNCS[name].kind is not Kind.POINTWISE:
        raise Error(f"there is no pointwise OpFunc named '{name}'")
    return OPFUNCS[name]


def producer(value: ir.Value) -> ComputeOp | None:
    """Returns the `ktir.compute` whose result a value is, or None if it comes from another op."""
    return value.owner if isinstance(value.owner, ComputeOp) else None


def replace_compute(
    rewriter: Rewriter, op: ComputeOp, compute: Compute, operands: Sequence[ir.Value]
) -> None:
    """Have an op compute something else, with the same result type and destination."""
    new = create_compute(compute, operands, op.result.type, operands_of(op)[1])
    for name, attribute in foreign_attributes(op).items():
        new.attributes[name] = attribute
    rewriter.replace_op(op, new)


def module_of(op: ir.Operation) -> ir.Operation:
    parent = op.operation.parent
    return op if parent is None else module_of(parent)
