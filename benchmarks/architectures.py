"""Compile a tiny model of each Hugging Face architecture under `strict`, and compare with float32.

    python benchmarks/architectures.py [MODEL_TYPE ...]

It ends with the table in docs/coverage.md. Exits with 1 if any is wrong or crashes.
"""

import copy
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from transformers.utils import logging

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.architectures import FAMILY, build, inputs

LIMIT = 2e-2


def main_result(output: object) -> torch.Tensor:
    named = (getattr(output, key, None) for key in ("logits", "last_hidden_state", "image_embeds"))
    return next((x for x in named if x is not None), output[0]).float()


@torch.no_grad()
def judge(name: str) -> tuple[str, str]:
    """A model is `imprecise`, and not wrong, if PyTorch's own float16 is over the limit too."""
    model = build(name)
    given = inputs(model)
    wide = {
        k: x.float() if getattr(x, "dtype", None) == torch.half else x for k, x in given.items()
    }
    expected = main_result(copy.deepcopy(model).float()(**wide))

    def error(run: object) -> float:
        return float((main_result(run(**given)) - expected).abs().max() / expected.abs().max())

    try:
        ours = error(ktir.compile(model, (), given, strict=True))
    except ktir.Error as refusal:
        verdict = "not exported" if "torch.export" in str(refusal) else "refused"
        return verdict, " ".join(str(refusal).split())
    except Exception as crash:
        return "crashed", repr(crash)
    if ours <= LIMIT:
        return "right", f"{ours:.1e}"
    return "wrong" if error(model) <= LIMIT else "imprecise", f"{ours:.1e}"


def main() -> None:
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sys.argv[1:] or FAMILY:
        verdict, detail = judge(name)
        families[FAMILY.get(name, "other")][name] = verdict
        print(f"{name:32}{verdict:14}{detail[:600]}", flush=True)
    print("\n| Family | Right | The others |\n|---|---|---|")
    for family, verdicts in families.items():
        others = [f"`{name}` ({v})" for name, v in verdicts.items() if v != "right"]
        print(
            f"| {family} | {len(verdicts) - len(others)} of {len(verdicts)} | {', '.join(others)} |"
        )
    sys.exit(any(v in ("wrong", "crashed") for each in families.values() for v in each.values()))


if __name__ == "__main__":
    main()
