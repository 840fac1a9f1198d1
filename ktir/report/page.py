"""A report as one HTML file, which draws itself from the JSON that it carries."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any


def render_page(report: Mapping[str, Any], texts: Mapping[str, str]) -> str:
    """Names from the model appear only in the JSON, and the script only ever shows them as text.

    A large model's IR runs to many megabytes, so it is compressed until someone opens it.
    """
    packed = {
        stage: _base64(gzip.compress(text.encode(), 6, mtime=0)) for stage, text in texts.items()
    }
    data = json.dumps({**report, "ir": packed}, separators=(",", ":")).replace("<", "\\u003c")
    page, style, *scripts = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "widgets.js", "js")
    )
    script = "\n".join(scripts)
    digest = _base64(hashlib.sha256(script.encode()).digest())
    return Template(page).substitute(style=style, script=script, digest=digest, data=data)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
