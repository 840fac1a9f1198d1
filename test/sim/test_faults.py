"""Each fault is planted in the loop nest of a sound program, and the checker must name it."""

import re

import numpy as np
import pytest
import torch

import ktir
from helpers.planned import planning
from helpers.simulated import edited, loops_text, simulate
from ktir.compute import Compute, Subscript, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F16
from ktir.opfuncs import OPFUNCS

X = np.random.default_rng(0).normal(size=(8, 100)).astype(np.float16)
MATRIX, DENSE = plain_access((0, 1)), Layout.of(X.shape, F16)
BY_ROWS, BY_STICKS = Fold(core=((0, 4),)), Fold(core=((1, 2), (0, 2)))
SPARSE = Layout.of((8,), F16, (0, UNIT))


def pointwise(name):
    return Compute(OPFUNCS[name], X.shape, (MATRIX,) * OPFUNCS[name].arity, MATRIX)


def program(*, neg_at=512, product_fold=BY_ROWS, last_kernel=0, mask=0.0, fill=None):
    """exp and neg go to LX, their product to LPDDR5 [0x800, 0x1000), and its row sums after it."""
    with planning() as plan:
        x = plan.upload(DENSE, fill=fill)
        exp = plan.compute(pointwise("exp"), [x], DENSE, BY_ROWS, lx=0)
        neg = plan.compute(pointwise("neg"), [x], DENSE, BY_ROWS, lx=neg_at)
        product = plan.compute(
            pointwise("mul"), [exp, neg], DENSE, product_fold, kernel=last_kernel
        )
        rows = Compute(OPFUNCS["sum"], X.shape, (MATRIX,), plain_access((0,)), (1,), mask=mask)
        return loops_text(plan.finish(plan.compute(rows, [product], SPARSE, BY_ROWS, kernel=2)))


SOUND = program()


def refused(text, message):
    with pytest.raises(ktir.CheckError, match=message):
        simulate(text, X, check=True)


def test_the_sound_program_passes():
    expected = (-X * np.exp(X)).astype(np.float32).sum(1)
    np.testing.assert_allclose(simulate(SOUND, X, check=True)[0], expected, rtol=2e-3)


def test_reading_what_nothing_wrote():
    text = edited(SOUND, r'\n *"ktir.copy_in".*', "")
    refused(text, r"'exp' on cores 0-3 reads LPDDR5 \[0x0, 0x800\), which nothing wrote")


def test_undefined_padding_reaches_a_sum():
    message = r"'sum' on cores 0-3 lets padding in LPDDR5 \[0xc48, 0x1000\) reach a real result"
    refused(program(mask=None), message)


def test_known_padding_may_enter_a_sum_only_if_it_is_neutral():
    simulate(program(mask=None, fill=0.0), X, check=True)
    refused(program(mask=None, fill=1.0), "'sum' on cores 0-3 lets padding in")


@pytest.mark.parametrize(
    ("fills", "is_sound"),
    [((0.0, 0.0), True), ((0.0, 2.0), True), ((2.0, 2.0), False), ((0.0, None), False)],
)
def test_padding_along_k_needs_a_zero_and_a_number(fills, is_sound):
    weights = Layout.of((100, 64), F16).resized({0: 128})
    maps = plain_access((0, 2)), plain_access((2, 1))
    with planning() as plan:
        pair = [
            plan.upload(each, fill=fill) for each, fill in zip((DENSE, weights), fills, strict=True)
        ]
        compute = Compute(OPFUNCS["batchmatmul"], (8, 64, 100), maps, MATRIX, (2,))
        text = loops_text(
            plan.finish(plan.compute(compute, pair, Layout.of((8, 64), F16), BY_ROWS))
        )
    arrays = X, np.ones((100, 64), np.float16)
    if is_sound:
        simulate(text, *arrays, check=True)
        return
    with pytest.raises(ktir.CheckError, match="'batchmatmul' on cores 0-3 lets padding in"):
        simulate(text, *arrays, check=True)


def test_access_outside_a_buffer():
    text = edited(SOUND, r"strides: \[512, 64, 1\]", "strides: [576, 64, 1]")
    refused(
        text, r"'exp' on core 3 accesses LPDDR5 \[0x0, 0x880\), outside its buffer LPDDR5 \[0x0"
    )


def test_a_later_launch_of_the_same_function_is_held_to_its_own_buffers():
    with planning() as plan:
        value = plan.upload(DENSE)
        for kernel in range(2):
            value = plan.compute(pointwise("neg"), [value], DENSE, BY_ROWS, kernel=kernel)
        text = loops_text(plan.finish(value))
    text = edited(text, r"(address = 4096.*size =) 2048", r"\1 1920")
    refused(text, r"'neg' on core 3 accesses .* outside its buffer LPDDR5 \[0x1000, 0x1780\)")


def test_access_outside_a_view():
    text = edited(SOUND, "arith.constant 2 : index", "arith.constant 3 : index")
    refused(text, "'exp' on core 3 accesses positions 0 to 10 of dim 1, outside its size of 8")


def test_access_off_a_stick_boundary():
    refused(program(neg_at=576), r"'neg' on cores 0-3 accesses LX \[0x240, .*off a stick boundary")


def test_live_lx_buffers_overlap():
    message = r"'mul' on cores 0-3 reads LX \[0x0, 0x200\), .*overlaps .* LX \[0x180, 0x380\)"
    refused(program(neg_at=384), message)


def test_lx_over_capacity():
    refused(program(neg_at=1_625_344 - 128), r"cores 0-31 needs LX \[0x18cc80, .*over its capacity")


def test_lx_read_after_its_kernel():
    message = r"'mul' on cores 0-3 reads LX \[0x0, 0x200\) after the kernel that wrote it has ended"
    refused(program(last_kernel=1), message)


def test_reading_a_slice_that_another_core_owns():
    refused(program(product_fold=BY_STICKS), "'mul' on cores 1, 3 reads a slice of LX .* not own")


def test_two_cores_write_one_address():
    text = edited(SOUND, r"sizes: \[8\], strides: \[64\]", "sizes: [8], strides: [0]")
    refused(text, r"'sum' .* race: core \d writes LPDDR5 \[0x1000, 0x1002\), which core \d writes")


def test_reading_what_another_core_writes():
    """Each row is replaced, in place, by the one below it."""
    below = (Subscript(((0, 1),), 1), Subscript.of(1))
    with planning() as plan:
        compute, x = Compute(OPFUNCS["neg"], (4, 100), (below,), MATRIX), plan.upload(DENSE)
        text = loops_text(plan.finish(plan.compute(compute, [x], DENSE, BY_ROWS, into=x)))
    refused(
        text, r"'neg' on cores 0-1 has a race: core 0 reads LPDDR5 \[0x80, 0x100\), which core 1"
    )


def test_an_output_element_is_never_written():
    text = edited(SOUND, r"(func.func @sum\w+.*grid = )\[4\]", r"\1[3]")
    refused(text, r"'sum' on cores 0-2 .* LPDDR5 \[0x1300, 0x1382\) are never written")


def test_a_copy_leaves_out_part_of_an_output():
    refused(edited(SOUND, r"sizes = \[8\]", "sizes = [7]"), "copies only 7 of 8 elements")


def test_span_over_the_limit():
    text = edited(SOUND, r"module attributes \{", "\\g<0>ktir.target = {span_bytes = 1024}, ")
    refused(text, "'exp' on cores 0-3 spans 2048 bytes of LPDDR5 .* over the limit of 1024")


def test_more_cores_than_the_target_has():
    text = edited(SOUND, r"module attributes \{", "\\g<0>ktir.target = {cores = 2}, ")
    refused(text, "has a grid of 4 cores, but the target has 2")


def test_a_fault_names_the_line_of_the_launch_that_made_it():
    """Both layers run one function, but only the second has lost its weights."""

    def model(x, first, second):
        hidden = x @ first
        return hidden @ second

    arrays = [torch.ones(64, 64).half() for _ in range(3)]
    text = ktir.compile(model, arrays, cores=1).ir("loops", locations=True, pretty=False)
    text = edited(text, r'\n *"ktir.copy_in"\(%arg2.*', "")
    line = model.__code__.co_firstlineno + 2
    with pytest.raises(ktir.CheckError, match=re.escape(f"test_faults.py:{line}: 'batchmatmul'")):
        simulate(text, *(array.numpy() for array in arrays), check=True)
