"""A plain NumPy executor of `graph`-stage IR, which tests the lowering rules by themselves."""

import numpy as np

from ktir.dialect.attributes import host_info, tensor_info
from ktir.dialect.bindings import attribute_of, body, children
from ktir.dialect.compute import into_of, read_compute
from ktir.dialect.context import mlir_context
from ktir.dialect.module import main_of, store_settings
from ktir.errors import Error
from ktir.frontend.evaluator import Evaluator
from ktir.frontend.export import import_model
from ktir.opfuncs import Kind
from ktir.options import Options
from ktir.passes.torch_to_ktir import TorchToKtir


def _rounded(values, type):
    format = tensor_info(type).format
    return format.decode(format.encode(np.asarray(values)))


def _coordinates(access, loops, picks):
    return tuple(
        picks if s.indirect else s.offset + sum(step * loops[n] for n, step in s.terms)
        for s in access
    )


def _compute(op, operands):
    compute, info = read_compute(op), tensor_info(op.result.type)
    opfunc, sizes, picks = compute.opfunc, compute.sizes, None
    loops = np.indices(sizes, sparse=True)
    if compute.index is not None:
        picks = operands[len(compute.inputs)][_coordinates(compute.index, loops, None)]
    inputs = [
        np.asarray(x[_coordinates(access, loops, picks)])
        for x, access in zip(operands, compute.inputs, strict=False)
    ]
    inputs = [x.reshape((1,) * (len(sizes) - x.ndim) + x.shape) for x in inputs]
    if opfunc.kind is Kind.CONTRACTION:
        moving = [[n for n, size in enumerate(x.shape) if size > 1] for x in inputs]
        kept = [n for n in compute.parallel if sizes[n] > 1]
        a, b = (x.squeeze() for x in inputs)
        values = np.einsum(a, moving[0], b, moving[1], kept, optimize=True)
    else:
        constants = [np.float32(constant) for constant in compute.constants]
        values = np.broadcast_to(opfunc.meaning(np, *inputs, *constants), sizes)
        if opfunc.monoid:
            values = getattr(np, opfunc.monoid.combine).reduce(values, compute.reduced)
            values = values * (constants[0] if opfunc.scale else 1)
    outer = [1 if n in compute.reduced else size for n, size in enumerate(sizes)]
    result = np.full(info.shape, np.nan, np.float32) if into_of(op) is None else operands[-1].copy()
    where = _coordinates(compute.result, np.indices(outer, sparse=True), picks)
    if where:
        where = tuple(np.broadcast_to(coordinate, outer) for coordinate in where)
    result[where] = np.reshape(_rounded(values, op.result.type), outer if where else ())
    return result


def run_graph(module, arguments):
    """Run `@main` on host tensors."""
    main, host_call = main_of(module), Evaluator(module)
    values = {v: x.array() for v, x in zip(body(main).arguments, arguments, strict=True)}
    for op in children(main):
        operands = [values[operand] for operand in op.operands]
        match op.name:
            case "func.return":
                return operands
            case "func.call":
                results = host_call(attribute_of(op, "callee"), operands)
            case "torch.vtensor.literal":
                results = [np.array(op.attributes["value"])]
            case "ktir.empty":
                results = [np.full(tensor_info(op.result.type).shape, np.nan, np.float32)]
            case "ktir.upload":
                limit = attribute_of(op, "limit")
                if limit and (operands[0].min() < 0 or operands[0].max() >= limit):
                    raise Error("an index is out of range")
                shape = tensor_info(op.result.type).shape
                results = [_rounded(operands[0], op.result.type).reshape(shape).copy()]
            case "ktir.download":
                shape, dtype = host_info(op.result.type)
                results = [operands[0].astype(dtype).reshape(shape)]
            case "ktir.write_back":
                source, target, *rows = operands
                dim, span = attribute_of(op, "dim"), attribute_of(op, "range")
                where = ... if dim is None else (*[slice(None)] * dim, *(rows or [slice(*span)]))
                target[where] = source[where]
                results = []
            case _:
                with np.errstate(all="ignore"):
                    results = [_compute(op, operands)]
        values.update(zip(op.results, results, strict=True))
    raise AssertionError("main does not return")


class GraphProgram:
    """A model lowered as far as `graph`, and callable."""

    def __init__(self, model, args=(), kwargs=None, dtype=None, **options):
        with mlir_context():
            self.imported = import_model(model, args, kwargs, dtype)
            self.module = self.imported.module.operation
            self.module.verify()
            store_settings(self.module, Options(**options))
            TorchToKtir().run(self.module)
            self.module.verify()

    def ir(self, stage="graph"):
        with mlir_context():
            return str(self.module)

    def __call__(self, *args, **kwargs):
        signature, weights = self.imported.signature, self.imported.weights
        inputs = iter(signature.flatten(args, kwargs))
        with mlir_context():
            arguments = [
                next(inputs) if field["ktir.kind"] == "input" else weights[field["ktir.name"]]
                for field in attribute_of(main_of(self.module), "arg_attrs", ())
            ]
            return signature.unflatten(run_graph(self.module, arguments), True)
