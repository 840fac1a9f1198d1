"""Compile a tiny model of each Hugging Face architecture under `strict`, and compare with float32.

    python benchmarks/architectures.py [--log FILE] [NAME ...]

It prints a line for each model, and ends with the table in docs/coverage.md. With `--log`, verdicts
are kept in that file, and a run that names no model repeats only those that were not right.
Exits with 1 if any is wrong or crashes.
"""

import argparse
import copy
import logging
import re
import sys
import warnings
from pathlib import Path

import torch

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.architectures import FAMILY, build, inputs

LIMIT = 2e-2
RIGHT, IN_PIECES = "right", "right in pieces"
MAIN_RESULTS = "logits", "last_hidden_state", "image_embeds", "prediction_outputs"


def main_result(output: object) -> torch.Tensor:
    named = (getattr(output, key, None) for key in MAIN_RESULTS)
    return next((x for x in named if x is not None), output[0]).float()


def in_pieces(model: torch.nn.Module, given: dict[str, object]) -> object:
    """Runs a model through torch.compile, which must not give up on any of its frames."""
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True),
        ktir.profile() as profile,
    ):
        output = torch.compile(model, backend="ktir", options={"strict": True})(**given)
    assert profile.to_dict()["time_us"] > 0, "nothing ran on the device"
    return output


@torch.no_grad()
def judge(name: str) -> tuple[str, str]:
    """A model is `imprecise`, and not wrong, if PyTorch's own float16 is over the limit too."""
    try:
        model = build(name)
    except ModuleNotFoundError as missing:
        return "not installed", str(missing)
    given = inputs(model)
    wide = {
        k: x.float() if getattr(x, "dtype", None) == torch.half else x for k, x in given.items()
    }
    expected = main_result(copy.deepcopy(model).float()(**wide))

    def error(output: object) -> float:
        return float((main_result(output) - expected).abs().max() / expected.abs().max())

    verdict, reason = RIGHT, ""
    try:
        try:
            ours = error(ktir.compile(model, (), given, strict=True)(**given))
        except ktir.Error as refusal:
            if not depends_on_data(refusal):
                raise
            verdict, reason = IN_PIECES, str(refusal)
            ours = error(in_pieces(model, given))
    except Exception as failure:
        cause = getattr(failure, "inner_exception", failure)
        return "refused" if isinstance(cause, ktir.Error) else "crashed", repr(cause)
    if ours <= LIMIT:
        return verdict, f"{ours:.1e} {reason}"
    theirs = error(model(**given))
    return "wrong" if theirs <= LIMIT else "imprecise", f"{ours:.1e}, and PyTorch {theirs:.1e}"


def depends_on_data(refusal: ktir.Error) -> bool:
    return bool(re.search("depends on (the data|a tensor's)|reads a tensor's value", str(refusal)))


def print_table(verdicts: dict[str, str]) -> None:
    print("\n| Family | Models | Right | Right through `torch.compile` | The others |")
    print("|---|---|---|---|---|")
    for family in dict.fromkeys(FAMILY.get(name, "other") for name in verdicts):
        own = {
            name.rpartition(".")[2]: verdict
            for name, verdict in verdicts.items()
            if FAMILY.get(name, "other") == family
        }
        pieces = ", ".join(f"`{name}`" for name, v in own.items() if v == IN_PIECES)
        others = ", ".join(f"`{name}` ({v})" for name, v in own.items() if not v.startswith(RIGHT))
        print(f"| {family} | {len(own)} | {[*own.values()].count(RIGHT)} | {pieces} | {others} |")
    counts = [*verdicts.values()].count
    print(f"\nOf {len(verdicts)}, {counts(RIGHT)} are right, and {counts(IN_PIECES)} in pieces.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--log", type=Path)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    verdicts = dict(line.split("\t")[:2] for line in lines)
    for name in args.names or [x for x in FAMILY if not verdicts.get(x, "").startswith(RIGHT)]:
        verdicts[name], detail = judge(name)
        detail = " ".join(detail.split())[:600]
        print(f"{name:40}{verdicts[name]:17}{detail}", flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(name, verdicts[name], detail, sep="\t", file=log)
    print_table(verdicts)
    sys.exit(any(verdict in ("wrong", "crashed") for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
