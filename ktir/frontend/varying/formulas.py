"""One spelling for each size, so that sizes which are equal compare equal.

PyTorch leaves a formula as the model's arithmetic made it. A model that rounds a length `s` up to
chunks of 16 has `n = s + (16 - s % 16) % 16` positions, in `n // 16` chunks of `n // (n // 16)`.
Here those become `16*c`, `c` and `16`, where `c` is `(s + 15) // 16`.
"""

from functools import lru_cache

import sympy

from ktir.frontend.torch_private import size_functions

_FLOOR = size_functions.FloorDiv
_REMAINDERS = size_functions.Mod, size_functions.PythonMod


@lru_cache(maxsize=1 << 12)
def normal(formula: sympy.Basic) -> sympy.Basic:
    """Gives a formula of the same value, as a sum of products of symbols and of quotients."""
    if not formula.args:
        return formula
    operands = [normal(each) for each in formula.args]
    if isinstance(formula, _FLOOR):
        return _floor(*operands)
    if isinstance(formula, _REMAINDERS) and operands[1].is_Integer:
        return sympy.expand(operands[0] - operands[1] * _floor(*operands), deep=False)
    rebuilt = formula.func(*operands)
    is_polynomial = formula.is_Add or formula.is_Mul or formula.is_Pow
    return sympy.expand(rebuilt, deep=False) if is_polynomial and formula.is_integer else rebuilt


def quotient(size: sympy.Expr, by: sympy.Expr) -> sympy.Expr | None:
    """Gives `size / by`, if the division leaves nothing over at any sizes."""
    if by == 0:
        return None
    hidden = {each: sympy.Dummy() for each in sympy.Tuple(size, by).atoms(sympy.Function)}
    exact = sympy.cancel(size.xreplace(hidden) / by.xreplace(hidden))
    if exact.as_numer_denom()[1] != 1:
        return None
    return exact.xreplace({dummy: each for each, dummy in hidden.items()})


def _floor(size: sympy.Expr, by: sympy.Expr) -> sympy.Expr:
    if (exact := quotient(size, by)) is not None:
        return exact
    if not by.is_Integer or by < 1:
        return _FLOOR(size, by)
    constant, terms = size.as_coeff_add()
    whole = sympy.Add(*(term for term in terms if term.as_coeff_Mul()[0] % by == 0))
    rest = size - whole - constant
    if rest.could_extract_minus_sign():  # (k - s) // n is -((s - k + n - 1) // n)
        return whole / by - _floor(by - 1 - rest - constant, by)
    return whole / by + constant // by + _FLOOR(rest + constant % by, by)
