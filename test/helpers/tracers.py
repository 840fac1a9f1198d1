"""Choosing the tracer, which ktir otherwise does by itself."""

from unittest.mock import Mock, patch

from ktir.frontend.capture import model
from ktir.frontend.capture.tape import NeedsExport


def tape_only():
    return patch.object(model, "exported", Mock(side_effect=AssertionError("the tape gave up")))


def export_only():
    return patch.object(model, "taped", Mock(side_effect=NeedsExport("a test that forbids it")))
