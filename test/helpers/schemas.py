"""Holding an exported folder to the published JSON Schemas."""

import json
from functools import cache
from pathlib import Path

from jsonschema.validators import validator_for

from helpers.reference import reference_path

_SCHEMAS = {
    "lean": "sdscbundle-schema-deeptools-2.1.0.json",
    "classic": "sdscbundle-schema-2026-08.json",
}


def check_export(folder):
    """Validate each operation's file, and return how many were held to the schema.

    The classic schema is a draft that lags behind Torch-Spyre's generator, so it judges only the
    float16 ops with neither an index nor a window.
    """
    schema = json.loads(Path(folder, "manifest.json").read_text())["schema"]
    documents = [json.loads(path.read_text()) for path in Path(folder).glob("*/*.json")]
    judged = [each for each in documents if schema == "lean" or _is_direct_float16(each)]
    for document in judged:
        _validator(schema).validate(document)
    return len(judged)


@cache
def _validator(name):
    schema = json.loads(reference_path("superdsc", "schema", _SCHEMAS[name]).read_text())
    return validator_for(schema)(schema)


def _is_direct_float16(document):
    (root,) = document.values()
    (dsc,) = root["dscs_"][0].values()
    formats = {operand["dataFormat_"] for operand in dsc["labeledDs_"]}
    return formats == {"SEN169_FP16"} and "paddingSizes_" not in dsc["N_"]
