"""What the three commands share: standard streams, exit statuses, and errors with no traceback."""

import argparse
import atexit
import gc
import os
import sys
import traceback
from collections.abc import Callable
from enum import IntEnum
from typing import NoReturn

from ktir.errors import CheckError, Error
from ktir.support.files import atomic_file


class Status(IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    WRONG = 3
    INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    """Reports a wrong option in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(Status.USAGE, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def exit_status(command: str, action: Callable[[], int]) -> int:
    """Run a command's body. With KTIR_TRACEBACK set, a failure also shows its traceback."""
    atexit.register(gc.freeze)  # the last collection would be a fifth of a short run
    try:
        status = action()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, and Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.ERROR
    except Exception as error:
        show_traceback(error)
        print(f"{command}: error: {describe(error)}", file=sys.stderr)
        return Status.WRONG if isinstance(error, CheckError) else Status.ERROR


def describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return f"unexpected {type(error).__name__}: {error} (set KTIR_TRACEBACK=1 to see where)"


def show_traceback(error: BaseException) -> None:
    if os.environ.get("KTIR_TRACEBACK"):
        traceback.print_exception(error)


def read_input(path: str) -> tuple[str, str]:
    """The name and text of an MLIR file, or of standard input for `-`."""
    from ktir.dialect.syntax import read_text

    if path != "-":
        return path, read_text(path)
    return "<stdin>", read_text(sys.stdin.fileno())  # type: ignore[arg-type]


def write_output(path: str, text: str) -> None:
    """Write a file, or standard output for `-`."""
    if path == "-":
        sys.stdout.write(text)
        return
    with atomic_file(path) as file:
        file.write_text(text, encoding="utf-8")
