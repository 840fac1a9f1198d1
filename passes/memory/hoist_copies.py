"""`ktir-hoist-copies`: leaving each layer with nothing but device tensors and device work."""

from collections.abc import Hashable

from torch_mlir import ir

from ktir.dialect.bindings import body, create, foreign_attributes, ops_in
from ktir.dialect.compute import create_compute, operands_of, read_compute
from ktir.dialect.layers import Renaming, build_call, calls_of, refresh_type
from ktir.dialect.module import main_of
from ktir.dialect.ops import AssignOp, ComputeOp, EmptyOp, UploadOp, WriteBackOp
from ktir.dialect.regions import buffer_history, is_overwritten
from ktir.passes.framework.base import Pass


class HoistCopies(Pass):
    """Move each layer's uploads and write-backs to its calls, now that their layouts are settled.

    Before:  @layer(%x, %weight) { %w = upload %weight;  return batchmatmul(%x, %w) }
    After:   @layer(%x, %w, %out) { return batchmatmul(%x, %w) into %out }

    `@main` then makes every buffer that differs from call to call, so that a layer needs addresses
    only for what it uses in passing. An upload that several calls only read is made once. State
    that several calls update in turn is uploaded for the first, and written back after the last.
    """

    name = "ktir-hoist-copies"
    accepts = ("spmd",)

    def run(self, module: ir.Operation) -> None:
        calls, main = calls_of(module), ops_in(main_of(module))
        writes = next(op for op in main if op == main[-1] or _is_write(op))
        uploads: dict[Hashable, ir.Value] = {}
        for op in main if calls else ():
            if isinstance(op.opview, UploadOp) and op.is_before_in_block(next(iter(calls))):
                uploads |= (
                    {} if is_overwritten(op.result) else {_key(op, op.operands[0]): op.result}
                )
        layers = {layer: _Hoisted(layer) for layer in dict.fromkeys(calls.values())}
        pending: dict[ir.Value, ir.Operation] = {}
        for call, layer in calls.items():
            layers[layer].replace(call, uploads, writes, pending)
        for hoisted in layers.values():
            hoisted.finish()


def _is_write(op: ir.Operation) -> bool:
    return isinstance(op.opview, WriteBackOp | AssignOp)


def _key(op: ir.Operation, host: Hashable) -> Hashable:
    return host, op.result.type, *op.attributes.items()


class _Hoisted:
    """A layer whose copies move to `main`.

    Making it adds the layer's new arguments. `replace` then rewrites each call, and `finish`
    removes the old arguments and the copies themselves.
    """

    def __init__(self, layer: ir.Operation) -> None:
        self._layer, block = layer, body(layer)
        self._old = list(block.arguments)
        *ops, end = ops_in(layer)
        self._writes = [op for op in ops if _is_write(op)]
        returned = [*end.operands, *(op.operands[0] for op in self._writes)]
        with ir.InsertionPoint(end), end.location:
            create("func.return", returned)
        end.erase()
        outputs = _destinations(layer)
        self._literals = [op for op in ops if op.name == "torch.vtensor.literal"]
        self._makers = [op for op in ops if isinstance(op.opview, UploadOp)] + outputs
        self._shared = {op for op in self._makers if op.operands and not is_overwritten(op.result)}
        for op in self._makers:
            op.result.replace_all_uses_with(block.add_argument(op.result.type, op.location))
        refresh_type(layer)

    def replace(
        self,
        call: ir.Operation,
        uploads: dict[Hashable, ir.Value],
        writes: ir.Operation,
        pending: dict[ir.Value, ir.Operation],
    ) -> None:
        """Rewrites one call, with the layer's uploads before it and its write-backs at `writes`.

        `uploads` has those that calls can share. `pending` has the write-back of each argument of
        `main` that an earlier call has changed.
        """
        renaming = Renaming.of(self._layer.location, call.location)
        given = dict(zip(self._old, call.operands, strict=True))
        operands = [value for value in given.values() if _is_device(value)]
        resumed = set()
        with ir.InsertionPoint(call), call.location:
            for op in self._makers:
                host = op.operands[0] if op.operands else None
                if write := pending.pop(given.get(host), None):
                    if self._resumes(op, write):
                        resumed.add(host)
                        operands.append(write.operands[0])
                        write.erase()
                        continue
                    write.move_before(call)
                # A literal stands for itself, so the calls of one layer share its upload.
                key = _key(op, given.get(host, host))
                if op not in self._shared or key not in uploads:
                    uploads[key] = _copy(op, given, renaming).result
                operands.append(uploads[key] if op in self._shared else uploads.pop(key))
            new = build_call(self._layer, operands)
            for name, attribute in foreign_attributes(call).items():
                new.attributes[name] = attribute
            results = iter(new.results)
            for old, result in zip(call.results, results, strict=False):
                old.replace_all_uses_with(result)
        with ir.InsertionPoint(writes), call.location:
            for op, result in zip(self._writes, results, strict=True):
                host = op.operands[1]
                if host in resumed:  # Earlier calls have changed other rows.
                    with renaming.location(op.location):
                        pending[given[host]] = create(WriteBackOp, [result, given[host]])
                else:
                    pending[given[host]] = _copy(op, given | {op.operands[0]: result}, renaming)
        call.erase()

    def _resumes(self, upload: ir.Operation, write: ir.Operation) -> bool:
        """Whether the layer can go on with the tensor that an earlier call would write back."""
        host = upload.operands[0]
        is_only = sum(host in list(op.operands) for op in self._makers) == 1
        is_alike = write.operands[0].type == upload.result.type and "fill" not in upload.attributes
        return is_only and is_alike and any(op.operands[1] == host for op in self._writes)

    def finish(self) -> None:
        for op in (*self._writes, *self._makers, *self._literals):
            op.erase()
        for position, argument in reversed(list(enumerate(self._old))):
            if not _is_device(argument):
                body(self._layer).erase_argument(position)
        if "arg_attrs" in self._layer.attributes:
            del self._layer.attributes["arg_attrs"]
        refresh_type(self._layer)


def _is_device(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _copy(op: ir.Operation, given: dict[ir.Value, ir.Value], renaming: Renaming) -> ir.Operation:
    """Builds a layer's op again in `main`, with any literal that it reads."""
    operands = [given[x] if x in given else x.owner.clone().result for x in op.operands]
    with renaming.location(op.location):
        return create(op.name, operands, list(op.results.types), dict(op.attributes.items()))


def _destinations(layer: ir.Operation) -> list[ir.Operation]:
    """Makes each result's buffer begin as an empty tensor, unless it is uploaded or passed in."""
    found = []
    for position in range(len(body(layer).operations[-1].operands)):
        maker = buffer_history(body(layer).operations[-1].operands[position])[-1].owner
        if isinstance(maker, ComputeOp):
            with ir.InsertionPoint.at_block_begin(body(layer)), maker.location:
                empty = create(EmptyOp, [], [maker.result.type])
            with ir.InsertionPoint(maker), maker.location:
                inputs, _ = operands_of(maker)
                new = create_compute(read_compute(maker), inputs, maker.result.type, empty.result)
            for name, attribute in maker.attributes.items():
                if name not in new.attributes:
                    new.attributes[name] = attribute
            maker.result.replace_all_uses_with(new.result)
            maker.erase()
            maker = empty.opview
        if isinstance(maker, EmptyOp):
            found.append(maker.operation)
    return list(dict.fromkeys(found))
