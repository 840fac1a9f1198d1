"""Which cores may exchange partial results: the rules on the inter-tile ops' integer sets."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir

from ktir.dialect.affine import evaluate
from ktir.errors import Error
from ktir.support.memo import memoized

EXAMINED = 256
"""A set may be unbounded, so the rules look only at core and group numbers below this."""

_NUMBERS = np.arange(EXAMINED)


@memoized
def constraints(attribute: ir.Attribute) -> tuple[ir.AffineMap, list[bool]]:
    """An integer set's expressions, and which are equalities. The bindings give only its text."""
    variables, _, rest = str(attribute).removeprefix("affine_set<").partition(" : ")
    expressions = re.sub(" [>=]= 0", "", rest)
    equalities = [relation == "==" for relation in re.findall("[>=]=", rest)]
    return ir.Attribute.parse(f"affine_map<{variables} -> {expressions}").value, equalities


def check_producers(groups: ir.Attribute, producers: ir.Attribute) -> None:
    numbers, members = _members(groups, producers)
    for core in np.flatnonzero(members.sum(axis=0) > 1)[:1]:
        first, second = numbers[members[:, core]][:2]
        raise Error(f"has core {core} in both group {first} and group {second}")


@memoized
def check_delivery(
    groups: ir.Attribute,
    producers: ir.Attribute,
    consumers: ir.Attribute,
    dependency: ir.Attribute | None,
    reduces: bool,
) -> None:
    numbers, producing = _members(groups, producers)
    _, consuming = _members(groups, consumers)
    for group, gives, takes in zip(numbers, producing, consuming, strict=True):
        if not takes.any():
            continue
        receivers = _NUMBERS[takes]
        if reduces:
            _check_reduction(group, gives, takes)
        sources = np.broadcast_to(gives, (len(receivers), EXAMINED))
        if dependency is not None:
            sources = _contains(dependency, _NUMBERS, [receivers[:, None], group])
            _check_dependency(group, gives, sources.sum(axis=0) > 0)
        for row in [] if reduces else np.flatnonzero(sources.sum(axis=1) != 1):
            raise Error(
                f"expects one source for core {receivers[row]} of group {group}, but has "
                f"{sources[row].sum()}; name it in producer_dependency_per_consumer"
            )


def _check_reduction(group: int, gives: NDArray[np.bool_], takes: NDArray[np.bool_]) -> None:
    if (strangers := _NUMBERS[takes & ~gives]).size:
        raise Error(f"delivers to core {strangers[0]}, which is no producer of group {group}")
    if takes.sum() not in (1, gives.sum()):
        raise Error(
            f"expects one or all of the {gives.sum()} producers of group {group} to consume, "
            f"but {takes.sum()} do"
        )


def _check_dependency(group: int, gives: NDArray[np.bool_], awaited: NDArray[np.bool_]) -> None:
    if (strangers := _NUMBERS[awaited & ~gives]).size:
        raise Error(f"depends on core {strangers[0]}, which is no producer of group {group}")
    if (ignored := _NUMBERS[gives & ~awaited]).size:
        raise Error(f"has no consumer that depends on core {ignored[0]} of group {group}")


@memoized
def _members(
    groups: ir.Attribute, cores: ir.Attribute
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The group numbers, and for each a row that says which cores are in it."""
    numbers = _NUMBERS[_contains(groups, _NUMBERS, [])]
    return numbers, _contains(cores, _NUMBERS, [numbers[:, None]])


def _contains(
    attribute: ir.Attribute, points: NDArray[np.int64], symbols: Sequence[NDArray[np.int64]]
) -> NDArray[np.bool_]:
    expressions, equalities = constraints(attribute)
    inside = np.ones(np.broadcast(points, *symbols).shape, bool)
    with np.errstate(over="ignore"):
        for expression, equality in zip(expressions.results, equalities, strict=True):
            value = evaluate(expression, [points], symbols)
            inside &= (value == 0) if equality else (value >= 0)
    return inside
