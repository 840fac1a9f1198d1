"""Reads files that anyone may have written, so that every complaint names a file and a field."""

import json
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ktir.errors import Error
from ktir.machine.backend_rules import Rule
from ktir.support.files import StrPath

T = TypeVar("T")

LARGEST = 2**40
"""No size or address on the device comes near this."""

_MAX_FILE_BYTES = 2**28
_DECIMAL = re.compile(r"-?[0-9]{1,19}")
_REQUIRED = object()
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


class Field:
    """A JSON value that knows where it came from."""

    __slots__ = ("file", "path", "value")

    def __init__(self, value: Any, file: Path, path: str = "") -> None:
        self.value, self.file, self.path = value, file, path

    def __str__(self) -> str:
        return f"{self.file}: {self.path.lstrip('.')}" if self.path else str(self.file)

    def fail(self, message: str) -> NoReturn:
        raise Error(f"{self}: {message}")

    def breach(self, rule: Rule, how: str) -> str:
        return f"{self}: {how}, which breaks {rule}"

    def refuse(self, rule: Rule, how: str) -> NoReturn:
        raise Error(self.breach(rule, how))

    def reject(self, wanted: str) -> NoReturn:
        self.fail(f"must be {wanted}, but is {reprlib.repr(self.value)}")

    def expect(self, wanted: object, reason: str = "") -> None:
        if self.value != wanted:
            self.reject(f"{wanted!r} ({reason})" if reason else repr(wanted))

    def get(self, key: str, default: object = None) -> "Field":
        value = self._as(dict).get(key, default)
        field = Field(value, self.file, f"{self.path}.{key}")
        if value is _REQUIRED:
            field.fail("is missing")
        return field

    def __getitem__(self, key: str) -> "Field":
        return self.get(key, _REQUIRED)

    def members(self) -> dict[str, "Field"]:
        return {key: self[key] for key in self._as(dict)}

    def elements(self, count: int | None = None) -> list["Field"]:
        values = self._as(list)
        if count not in (None, len(values)):
            self.fail(f"must have length {count}, but has length {len(values)}")
        return [Field(value, self.file, f"{self.path}[{i}]") for i, value in enumerate(values)]

    def only_member(self) -> "Field":
        members = list(self.members().values())
        if len(members) != 1:
            self.fail(f"must have one key, but has {len(members)}")
        return members[0]

    def text(self) -> str:
        return self._as(str)

    def integer(self, least: int = 0, most: int = LARGEST) -> int:
        """A whole number, which the format writes as 64, 64.0 or "64" depending on the field."""
        value = self.value
        if (type(value) is str and _DECIMAL.fullmatch(value)) or (
            type(value) is float and value.is_integer()
        ):
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            self.reject(f"an integer from {least} to {most}")
        return value

    def integers(self, least: int = 0, count: int | None = None) -> tuple[int, ...]:
        return tuple(element.integer(least) for element in self.elements(count))

    def lookup(self, table: Mapping[str, T], what: str) -> T:
        if self.text() not in table:
            self.fail(f"unknown or unsupported {what} {reprlib.repr(self.value)}")
        return table[self.value]

    def neighbour(self) -> Path:
        """The path that this field names, which must exist within the folder of its own file."""
        path = self.file.parent / self.text()
        try:
            inside = path.resolve().is_relative_to(self.file.parent.resolve())
            exists = inside and path.exists()
        except (OSError, ValueError, RuntimeError):
            self.reject("a file name")
        if not inside:
            self.fail(f"{self.value!r} leaves its folder")
        if not exists:
            self.fail(f"{self.value!r} does not exist")
        return path

    def _as(self, kind: type[T]) -> T:
        if not isinstance(self.value, kind):
            self.reject(_KINDS[kind])
        return self.value


def as_path(path: StrPath) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise Error(f"expected the path of a file or folder, not {type(path).__name__}") from None


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise Error(f"{path}: no such file")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise Error(f"{path}: is larger than {_MAX_FILE_BYTES} bytes")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise Error(f"{path}: cannot be read: {error}") from None


def read_json(path: Path) -> Field:
    try:
        return Field(json.loads(read_text(path)), path)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: is not valid JSON: {error}") from None
