"""Running a `RandomProgram` in each way that ktir can, against its oracle."""

import tempfile
import warnings
from dataclasses import replace

import torch

import ktir
import ktir.superdsc
from helpers.precision import matmul_precision
from helpers.random_programs import DTYPES, NAMESPACE
from helpers.traffic import assert_above_floors


class Mute(torch.nn.Module):
    """Turns the results into zeros, until a change to the model lets them through."""

    def __init__(self):
        super().__init__()
        self.on = True

    def forward(self, results):
        return [torch.zeros_like(x) for x in results] if self.on and self.training else results


CHANGES = {
    "an attribute": lambda module: setattr(module.last, "on", False),
    "eval": lambda module: module.eval(),
    "a hook": lambda module: module.last.register_forward_hook(lambda _, args, __: args[0]),
    "a submodule": lambda module: setattr(module, "last", torch.nn.Identity()),
    "the buffers": lambda module: None,
}
"""Each is made after a first call, whose buffers of zeros are then replaced."""


def check(program):
    """Compare the plain run, the checked run and the SuperDSC interpreter with PyTorch."""
    target = program.options["target"]
    try:
        with matmul_precision(program.matmul_precision):
            _check(program)
    except ktir.Error as error:
        # A drawn span may be less than one stick of each of a few dims takes. Then it is widened.
        if "however it is split" in str(error) and target.span_bytes < ktir.Target.span_bytes:
            program.options["target"] = replace(target, span_bytes=target.span_bytes * 8)
            check(program)
        elif not _refuses_aliases(program, error):
            raise


def _refuses_aliases(program, error):
    aliased = any(source.view for source in program.sources)
    return aliased and any("_(" in line for line in program.lines) and "memory" in str(error)


class _Layer(torch.nn.Module):
    """Runs lines on the caller's variables. Every layer's lines have the same file and numbers."""

    def __init__(self, lines, hooked):
        super().__init__()
        self.text = "\n".join(lines)
        if hook := "\n".join(hooked):
            self.register_forward_hook(lambda _, args, __: exec(hook, NAMESPACE | DTYPES, *args))

    def forward(self, variables):
        exec(self.text, NAMESPACE | DTYPES, variables)


def _lines_calling_layers(program):
    lines = list(program.lines)
    for number, (own, hooked) in reversed(list(enumerate(program.layers))):
        made = [f"v{n} = variables['v{n}']" for n in (*own, *hooked)]
        call = ["variables = dict(locals(), variables=None)", f"self.layers[{number}](variables)"]
        lines[own.start : hooked.stop] = [*call, *made]
    return lines


def module_of(program):
    """The program as a module with fresh buffers, with its inputs and with both, by name."""
    module = _module(program)
    return module, *_new_tensors(program, module)


def _module(program):
    inputs = [s.name for s in program.sources if not s.is_buffer]
    buffers = [f"{s.name} = self.{s.name}" for s in program.sources if s.is_buffer]
    ending = f"return self.last([{', '.join(program.results)}])"
    body = [*buffers, *_lines_calling_layers(program), ending]
    scope = NAMESPACE | DTYPES
    exec("\n    ".join([f"def forward(self, {', '.join(inputs)}):", *body]), scope)
    module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
    module.last = torch.nn.Identity() if program.change in (None, "the buffers") else Mute()
    module.layers = torch.nn.ModuleList(
        _Layer(*([program.lines[n] for n in part] for part in layer)) for layer in program.layers
    )
    return module


def _new_tensors(program, module):
    """Give the module its buffers. Returns the inputs, and those with the buffers."""
    state = {}
    for source in program.sources:
        state[source.name] = eval(source.view, {}, state) if source.view else source.values.clone()
        if source.is_buffer:
            module.register_buffer(source.name, state[source.name])
    return {s.name: state[s.name] for s in program.sources if not s.is_buffer}, state


def _check(program):
    module, inputs, state = module_of(program)
    if program.change:
        compiled = ktir.compile(module, strict=True, **program.options)
        for buffer in module.buffers():
            buffer.zero_()
        compiled(*inputs.values())
        inputs, state = _new_tensors(program, module)
        CHANGES[program.change](module)
    else:
        compiled = ktir.compile(module, tuple(inputs.values()), strict=True, **program.options)

    assert_above_floors(compiled)

    def reset():
        for source in program.sources:
            if not source.view:
                state[source.name].copy_(source.values)

    def compare(label, results, written):
        for name, value in (*zip(program.results, results, strict=True), *written.items()):
            program.compare(name, value, label)

    plain = (
        [x.clone() for x in compiled(*inputs.values())],
        {n: x.clone() for n, x in state.items()},
    )
    reset()
    with warnings.catch_warnings(action="ignore", category=ktir.RangeWarning):
        results = compiled.check(*inputs.values())
    compare("plain", *plain)
    compare("checked", results, state)
    reset()
    with tempfile.TemporaryDirectory() as folder:
        compiled.export_superdsc(folder)
        ktir.superdsc.verify(folder)
        # An export computes in DL16, and on its own copy of each buffer.
        if program.fits_dl16 and not _writes_may_reach_a_buffer(program):
            compare("SuperDSC", ktir.superdsc.run(folder, *inputs.values()), inputs)
    if len(state) > len(inputs) and program.options["numerics"] == "ieee":
        _check_resident_state(compiled, inputs, state)


def _writes_may_reach_a_buffer(program):
    buffers = {source.name for source in program.sources if source.is_buffer}
    shared = any({s.name, s.view.partition(".")[0]} & buffers for s in program.sources if s.view)
    return shared and any("_(" in line for line in program.lines)


def _check_resident_state(compiled, inputs, state):
    """Going on from the buffers that a call left on the device is as uploading them again."""
    compiled(*inputs.values())
    before, ends = {name: tensor.clone() for name, tensor in state.items()}, []
    for _ in range(2):
        ends.append([x.clone() for x in (*compiled(*inputs.values()), *state.values())])
        for name, tensor in state.items():
            tensor.copy_(before[name])
    torch.testing.assert_close(*ends, rtol=0, atol=0, equal_nan=True)
