"""What `coordInfo` should say: the coordinates that an operand holds, as nested affine folds."""

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.formats import FP8
from ktir.superdsc.interpreter.operation import Operand, Operation
from ktir.superdsc.interpreter.opfuncs import DEPTHWISE

Levels = dict[str, tuple[int, int]]
"""The step (`alpha_`) and count (`factor_`) of each level that has more than one entry."""


def read_levels(entry: Field) -> Levels:
    functions = entry["folds"]["dim_prop_func"].elements()
    indices = entry["folds"]["dim_prop_attr"].elements(len(functions))
    levels = {}
    for function, index in zip(functions, indices, strict=True):
        function["Affine"].get("beta_", 0).expect(0)
        if (count := index["factor_"].integer()) > 1:
            levels[index["label_"].text()] = (function["Affine"]["alpha_"].integer(), count)
        elif count == 0 and index["label_"].value != "elem_arr_1":  # less than one stick
            index["factor_"].reject("at least 1")
    return levels


def plain_levels(operand: Operand, dim: str, whole: bool = False) -> Levels:
    """The levels of a dim that is stored in order, for one tile or for the `whole` tensor."""
    work, lanes = operand.work, operand.lanes(dim)
    if operand.scales[dim] == -2:
        return {"elem_arr_0": (0, lanes)}
    if operand.scales[dim] == -1:
        return {}
    tile, slices = (work.sizes[dim], 1) if whole else (work.tile[dim], work.slices[dim])
    if lanes > 1:
        return _levels((tile, slices), (lanes, tile // lanes), (1, lanes))
    return _levels((tile, slices), (1, tile))


def special_levels(op: Operation, operand: Operand, dim: str) -> tuple[Rule, list[Levels]] | None:
    """The forms allowed for a window, an index's stick or fp8, the usual one first, by rule."""
    tile, slices = operand.work.tile[dim], operand.work.slices[dim]
    cores = (tile, slices)
    if operand is op.index and dim == operand.stick:
        return Rule.INDEX_FORM, [plain_levels(operand, dim)]
    if operand is op.inputs[0] and (window := op.work.windows.get(dim)):
        advance, taps = tile * window.stride, op.work.sizes[window.tap]
        exact = _levels((advance, slices), (1, window.span - (slices - 1) * advance))
        if op.name == "conv2d":
            return Rule.WINDOW_FIELDS, [exact]
        if op.name == DEPTHWISE:
            return Rule.WINDOW_FIELDS, [_levels((advance, slices), (1, advance + taps - 1))]
        share = window.total // slices  # which is exact only where a pool's windows abut
        return Rule.WINDOW_FIELDS, [_levels((share, slices), (1, share)), exact]
    if operand.format is not FP8 or operand.lanes(dim) == 1:
        return None
    if len(operand.parts) > 1:
        # Torch-Spyre's generator counts the elements of a whole stick along either dim.
        whole = [] if tile % 128 else [_levels(cores, (128, tile // 128), (1, 128))]
        return Rule.FP8_WEIGHT_FOLD, [plain_levels(operand, dim), *whole]
    if op.name == "batchmatmulfp8":
        return Rule.FP8_LANES, [_levels(cores, (128, tile // 128), (8, 8), (64, 2), (1, 8))]
    return None


def _levels(cores: tuple[int, int], *arrays: tuple[int, int]) -> Levels:
    """`arrays` are the `elem_arr` levels, outermost first."""
    levels = {"core_fold": cores}
    levels |= {f"elem_arr_{len(arrays) - n}": level for n, level in enumerate(arrays, 1)}
    return {label: level for label, level in levels.items() if level[1] > 1}
