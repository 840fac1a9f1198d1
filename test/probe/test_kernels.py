"""A file of kernel times is read as it was meant, or refused with the line and the cause."""

import pytest

import ktir
from ktir.probe.kernels import COLUMNS, read_timings

NEG = "neg,,,,,64,64,1,,,,,1,off,1.5,"


def read(folder, *lines):
    (folder / "times.csv").write_text("\n".join([",".join(COLUMNS), *lines]))
    return read_timings(folder / "times.csv")


def gap(time):
    return f"launch_gap,,,,,,,,,,,,1,off,{time},"


def test_blank_rows_are_skipped_and_the_gaps_of_several_runs_are_averaged(tmp_path):
    (kernel,), gap_us = read(tmp_path, gap(100), "," * 15, NEG.replace(",", ", "), gap(300))
    assert (kernel.shape, kernel.measured_us, gap_us) == ((64, 64), 1.5, 200)


def test_case_spaces_and_a_decimal_point_change_nothing(tmp_path):
    plain, edited = "add3,,,,,64,64,1,,,,,1,on,1.5,", "Add3 ,,,,,64.0,64.0,1.0,,,,,1,On ,1.5,"
    kernels, _ = read(tmp_path, plain, edited, plain.replace("on", "off"))
    first, second, without_lx = (x.modelled_us(ktir.Target().calibration) for x in kernels)
    assert first == second != without_lx


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (gap("nan"), "kernel_us must be a positive time"),
        (gap(-5), "kernel_us must be a positive time"),
        (NEG.replace("1.5", "1,5"), "it must have one cell for each column"),
        (NEG.replace("64,64", "0,64"), "rows must be a positive integer"),
        (NEG.replace("64,64", "2.000,64"), "rows must be a positive integer"),
        (NEG.replace("off", "yes"), "lx must be on, off"),
        (NEG.replace("64,1,", "64,99,"), "cores must be at most 32"),
        ("mm,1,64,64,64,,,,1,2,,1,1,off,1,", "split_n must be a positive integer"),
        ("mm,1,64,64,64,,,,1,64,1,1,1,off,1,", "the split takes 64 cores"),
    ],
)
def test_a_bad_row_is_refused(line, message, tmp_path):
    with pytest.raises(ktir.Error, match=f"line 3: {message}"):
        read(tmp_path, NEG, line)
