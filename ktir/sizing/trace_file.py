"""Reading a trace of requests from CSV, as a program or a spreadsheet writes it."""

import csv
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from ktir.errors import Error
from ktir.sizing.traffic import Arrival, Trace
from ktir.support.files import StrPath

_HEADINGS = {
    "time": ("time", "times", "timestamp", "arrival", "arrivaltime"),
    "prompt": ("prompt", "prompttokens", "inputtokens", "contexttokens", "requesttokens"),
    "output": ("output", "outputtokens", "completiontokens", "generatedtokens", "responsetokens"),
}
"""Each column's names, without their spaces and punctuation. "times" is `time (s)`."""

_NUMBER = r"\+?(\d+|[1-9]\d{{0,2}}({0}\d{{3}})+|(?={1}\d))({1}\d*)?(e[-+]?\d{{1,2}})?"
_MARKS = {".": ",", ",": "."}
"""Each decimal mark, with the one that then sets thousands apart."""
_DAYS = 40_000, 55_000
"""The numbers by which a spreadsheet holds the dates from 2009 to 2050."""


def read_trace(path: StrPath) -> Trace:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        return _trace_of(lines)
    except UnicodeDecodeError:
        raise Error(f"the trace {path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, ValueError, csv.Error) as error:
        raise Error(f"cannot read the trace {path}: {error}") from None


def _trace_of(lines: Sequence[str]) -> Trace:
    start, delimiter, headings = _header_in(lines)
    rows = dict(_rows_after(lines, start, delimiter, headings))
    if not rows:
        raise ValueError("it has no requests")
    # A file has one decimal mark, and a cell such as 0,5 tells which. Cells such as 1.100 do not.
    cells = [cell for row in rows.values() for cell in row]
    fits = {mark: sum(_number(cell, mark) is not None for cell in cells) for mark in _MARKS}
    marks = [mark for mark in _MARKS if fits[mark] == max(fits.values())]
    marks = marks[:1] if delimiter == "," else marks
    requests, are_dates = [], set()
    for line, (time, prompt, output) in rows.items():
        try:
            seconds, is_date = _time(time, marks)
            are_dates.add(is_date)
            if len(are_dates) > 1:
                raise ValueError(f"the time is {time!r}, but dates and seconds cannot be mixed")
            counts = _count("prompt", prompt, marks), _count("output", output, marks)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        requests.append((seconds, *counts))
    requests.sort(key=lambda request: request[0])
    if are_dates == {False}:
        _require_seconds(requests[0][0], requests[-1][0])
    return Trace([Arrival(float(time - requests[0][0]), a, b) for time, a, b in requests])


def _require_seconds(first: Decimal, last: Decimal) -> None:
    if first > 10**11:
        raise ValueError(f"a time such as {first} seems to be in milliseconds; give seconds")
    if _DAYS[0] < first < _DAYS[1] and last - first < 31:
        raise ValueError(
            f"a time such as {first} may be a spreadsheet's date, in days; give seconds from 0"
        )


def _header_in(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Finds the first line that names the columns, since a title may stand above it."""
    known = {name: column for column, names in _HEADINGS.items() for name in names}
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = (re.sub(r"[\W_]", "", cell).lower() for cell in cells)
            headings = [known.get(name, name) for name in names]
            if _HEADINGS.keys() <= set(headings):
                if twice := [name for name in _HEADINGS if headings.count(name) > 1]:
                    raise ValueError(f"line {number + 1}: two columns give the {twice[0]}")
                return number + 1, delimiter, headings
    raise ValueError("no line names the columns time (in seconds), prompt and output")


def _rows_after(
    lines: Sequence[str], start: int, delimiter: str, headings: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Gives the number of each line that is not empty, with its time, prompt and output."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells, line = [cell.strip() for cell in row], start + reader.line_num
        if any(cells[len(headings) :]):
            raise ValueError(f"line {line}: it has {len(cells)} cells, for {len(headings)} columns")
        if any(cells):
            cells += [""] * len(headings)
            yield line, [cells[headings.index(name)] for name in _HEADINGS]


def _number(cell: str, mark: str) -> Decimal | None:
    thousands = rf"[{_MARKS[mark]}\s'’]"  # noqa: RUF001
    if not re.fullmatch(_NUMBER.format(thousands, re.escape(mark)), cell, re.IGNORECASE):
        return None
    return Decimal(re.sub(thousands, "", cell).replace(mark, "."))


def _only_reading(cell: str, marks: Sequence[str]) -> Decimal | None:
    readings = {_number(cell, mark) for mark in marks} - {None}
    if len(readings) > 1:
        raise ValueError(f"{cell!r} may have decimals or thousands; write no mark for thousands")
    return next(iter(readings), None)


def _count(column: str, cell: str, marks: Sequence[str]) -> int:
    number = _only_reading(cell, marks)
    if number is None or number < 1 or number != int(number):
        raise ValueError(f"the {column} is {cell!r}, but must be a positive whole number of tokens")
    return int(number)


def _time(cell: str, marks: Sequence[str]) -> tuple[Decimal, bool]:
    """Gives seconds, and whether the cell has a date. One without a zone is taken to be in UTC."""
    if (seconds := _only_reading(cell, marks)) is not None:
        return seconds, False
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        wanted = "seconds, or a date such as 2025-01-31 12:00:00.25"
        raise ValueError(f"the time is {cell!r}, but must be {wanted}") from None
    return Decimal(str(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())), True
