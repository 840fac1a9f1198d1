"""Holding an exported folder to the published JSON Schemas."""

import json
from functools import cache
from pathlib import Path

from jsonschema.validators import validator_for

from support.reference import reference_path

_SCHEMAS = {
    "lean": "sdscbundle-schema-deeptools-2.1.0.json",
    "classic": "sdscbundle-schema-2026-08.json",
}
_CLASSIC_ONLY = {
    *("coreFoldProp_", "coreletFoldProp_", "sdscFoldProps_", "sdscFolds_", "coreIdToDsc_"),
    *("coreIdToDscSchedule", "coreletSplit_", "rowSplit_", "peSfpSplit_", "location"),
}


def check_export(folder):
    """Validate each operation's file, and return how many were held to each schema.

    Lean judges every file, a Classic one without its extra fields. The Classic schema is a draft
    that knows only direct float16 ops, so it judges only those.
    """
    schema = json.loads(Path(folder, "manifest.json").read_text())["schema"]
    counts = dict.fromkeys(_SCHEMAS, 0)
    for path in Path(folder).glob("*/*.json"):
        documents = {schema: json.loads(path.read_text())}
        if schema == "classic":
            documents["lean"] = json.loads(path.read_text(), object_hook=_without_classic_fields)
            if not _is_direct_float16(documents["classic"]):
                del documents["classic"]
        for name, document in documents.items():
            _validator(name).validate(document)
            counts[name] += 1
    return counts


@cache
def _validator(name):
    schema = json.loads(reference_path("superdsc", "schema", _SCHEMAS[name]).read_text())
    return validator_for(schema)(schema)


def _without_classic_fields(fields):
    return {name: value for name, value in fields.items() if name not in _CLASSIC_ONLY}


def _is_direct_float16(document):
    (root,) = document.values()
    (dsc,) = root["dscs_"][0].values()
    return all(operand["dataFormat_"] == "SEN169_FP16" for operand in dsc["labeledDs_"])
