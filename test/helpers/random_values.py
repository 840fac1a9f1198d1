"""Lines for a `RandomProgram` that try a format's range: real floats, and large integers."""

import torch

from helpers.random_programs import Rounding

NEVER, UNLESS_SMALL, ALWAYS, RESULT, ELEMENT = Rounding

_SMOOTH = ("{0} * 0.37", "{0} * {0}", "{0}.abs().sqrt()", "{0}.exp()", "{0}.abs().pow(1.5)")
_SMOOTH += ("{0}.abs().clamp(min={1}).rsqrt()", "1 / {0}.abs().clamp(min={1})", "{0}.abs().log1p()")
_BOUNDED = ("{0}.abs().clamp(min={1}).log()", "{0}.tanh()", "{0}.sigmoid()", "F.gelu({0})")
_BOUNDED += ("F.silu({0})", "F.softplus({0})")


def decades(draw, dtype):
    """The powers of ten between which one tensor's values lie."""
    least, most = (-4, 3) if dtype == torch.float16 else draw.choice(((-4, 4), (-8, 8), (-18, 18)))
    top = draw.choice(sorted(range(least + 1, most + 1), key=abs))
    return max(top - draw.choice((1, 3, 12)), least), top


def real_arithmetic(draw, x, shape):
    """Each of these magnifies an error in a small element, so its operand must be accurate."""
    program = draw.program
    if not program[x].is_floating_point() or not program.is_accurate(x) or 0 in shape:
        return None
    least = 1e-4 if program[x].dtype == torch.float16 else 1e-8 if program.fits_dl16 else 1e-18
    forms = [
        *((form.format(x, least), ELEMENT) for form in _SMOOTH),
        *((form.format(x, least), RESULT) for form in _BOUNDED),
    ]
    if shape and shape[-1] > 4 and draw.rarely(2):
        forms = [
            (f"F.layer_norm({x}, {shape[-1:]}, eps=1e-12)", RESULT),
            (f"F.rms_norm({x}, {shape[-1:]}, eps=1e-12)", RESULT),
            (f"torch.linalg.vector_norm({x}, dim=-1)", ELEMENT),
            (f"{x}.abs().mean(-1)", ELEMENT),
            (f"{x}.std(-1)", ALWAYS),
        ]
        # Rounding is all that is left of a row of equal values, once it is centred.
        rows = program[x].double()
        forms = forms[bool((rows.std(-1) < rows.abs().amax(-1) / 8).any()) :]
    return draw.choice(forms)


def large_integers(draw, x, shape):
    """Ids that no float32 holds, chosen by something that the device computed."""
    program = draw.program
    if not program.is_exact(x) or not shape or 0 in shape:
        return None
    dtype, bits = draw.choice(((torch.int64, 25), (torch.int32, 30), (torch.int64, 55)))
    base, dim = draw.choice((1, -1)) * 2**bits, draw.dim(shape)
    ids = program.integers(shape, dtype, base, draw.rarely(4))
    chosen, best = f"torch.where({x} > 0, {ids}, {base + 1})", f"({x} * 1).argmax({dim}, True)"
    forms = (chosen, f"{chosen} == {ids}", f"{chosen}.amax({dim})", f"{chosen}.flip({dim}) - {ids}")
    forms += (f"torch.cat([{ids}, {best}], {dim})", f"{ids} + {best}", f"{ids} * ({x} > 0)")
    forms += (f"{ids}.masked_fill({x} > 0, -100)",)
    return draw.choice(forms), NEVER
