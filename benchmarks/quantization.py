"""What each quantisation scheme saves and costs: the tables of docs/low-precision.md.

python benchmarks/quantization.py [traffic] [accuracy]

Accuracy needs the MiniLM and SmolLM2 checkpoints.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import ktir
from ktir.machine.options import SCHEMES

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers import models
from helpers.quantized import embeddings, perplexity, quantised, sentence_inputs


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def granite_layer(tokens: int, scheme: str | None) -> dict[str, float]:
    """The figures of one layer, as the difference between models of two layers and of one."""
    reports = []
    for layers in 1, 2:
        model, inputs = models.granite_8b(tokens, layers)
        program = ktir.compile(model, (), inputs | {"use_cache": False}, quantize=scheme)
        reports.append(program.report().to_dict())
    return {name: reports[1][name] - reports[0][name] for name in ("ddr_bytes", "time_us")}


def traffic() -> None:
    heading("Tokens", "Scheme", "Traffic, MB", "Of float16's", "Modelled time, us", "Of float16's")
    for tokens in 1, 512:
        layers = {scheme: granite_layer(tokens, scheme) for scheme in (None, *SCHEMES)}
        for scheme, layer in layers.items():
            moved, time = (layer[name] / layers[None][name] for name in ("ddr_bytes", "time_us"))
            cells = f"{layer['ddr_bytes'] / 1e6:.1f}", f"{moved:.3f}", f"{layer['time_us']:,.0f}"
            row(tokens, scheme or "float16", *cells, f"{time:.3f}")


@torch.no_grad()
def accuracy() -> None:
    exact, inputs = models.checkpoint("minilm", torch.float32)[0], sentence_inputs()
    half, reference = models.checkpoint("minilm")[0], embeddings(exact, inputs)
    heading("Scheme", "Worst sentence", "One word", "In PyTorch: worst sentence", "One word")
    for scheme in None, *SCHEMES:
        pair = ktir.compile(half, quantize=scheme), quantised(exact, scheme) if scheme else half
        cosines = [F.cosine_similarity(embeddings(each, inputs), reference) for each in pair]
        row(scheme or "float16", *(f"{x:.4f}" for c in cosines for x in (c[:-1].min(), c[-1])))

    exact, inputs = models.checkpoint("smollm2", torch.float32)
    half, ids = models.checkpoint("smollm2")[0], inputs["input_ids"]
    reference = exact(ids, use_cache=False).logits
    heading("Scheme", "Perplexity", "Same next token", "In PyTorch: perplexity", "Same next token")
    row("float32", "", "", f"{perplexity(reference, ids):,.1f}", "100%")
    for scheme in None, *SCHEMES:
        pair = ktir.compile(half, quantize=scheme), quantised(exact, scheme) if scheme else half
        cells = []
        for logits in (each(ids, use_cache=False).logits for each in pair):
            same = (logits.argmax(-1) == reference.argmax(-1)).float().mean()
            cells += [f"{perplexity(logits, ids):,.1f}", f"{same:.0%}"]
        row(scheme or "float16", *cells)


if __name__ == "__main__":
    tables = {"traffic": traffic, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[[], *tables], metavar="TABLE")
    for name in parser.parse_args().tables or tables:
        tables[name]()
