"""What paging a cache costs, and what fp8 saves: the tables of docs/low-precision.md.

python benchmarks/paged.py [time] [perplexity]

Times are modelled. Perplexity needs the SmolLM2 checkpoint, and runs it in the simulator.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers
from quantization import heading, row
from simulate import DecodeStep

import ktir
from ktir.integrations.hugging_face.batching import Shape
from ktir.integrations.hugging_face.paged_model import PagedModel

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers import models
from helpers.quantized import perplexity

SHAPES = Shape(32, 1, 4096), Shape(32, 1, 2048), Shape(4, 1, 512), Shape(1, 512, 2048)
TEXT, TOKENS = Path(__file__).parents[1] / "docs" / "architecture.md", 1024


def granite(layers):
    """Builds Granite 8B's layers without weights, and with a vocabulary that costs little."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12800, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    factors = {"attention_multiplier": 1 / 128, "residual_multiplier": 0.22}
    config = transformers.GraniteConfig(vocab_size=512, **sizes, **factors)
    with torch.device("meta"):
        return transformers.GraniteForCausalLM(config).half().eval()


def contiguous(layers, shape):
    with torch.device("meta"):
        step = DecodeStep(granite(layers), shape.bucket, shape.batch)
        ids = torch.zeros(shape.batch, shape.size, dtype=torch.long)
        return ktir.compile(step, (ids, torch.tensor(0))).report()


def paged(layers, shape, cache_dtype=None):
    served = PagedModel(granite(layers), shape.bucket, shape.batch, {"cache_dtype": cache_dtype})
    served.allocate(served.groups, 2049, 64)
    return served.variant(shape).report()


def layer_us(report, *arguments):
    """Gives what a second layer adds to a step."""
    one, two = (report(layers, *arguments).to_dict()["time_us"] for layers in (1, 2))
    return two - one


def time():
    heading(
        "Sequences x tokens", "Context", "Contiguous, us", "Paged, us", "Ratio", "Paged in fp8, us"
    )
    for shape in SHAPES:
        theirs, ours = layer_us(contiguous, shape), layer_us(paged, shape)
        cells = f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.3f}"
        narrow = layer_us(paged, shape, "fp8")
        row(f"{shape.batch} x {shape.size}", f"{shape.bucket:,}", *cells, f"{narrow:,.0f}")
    print("\nThe aims are a ratio of at most 1.06, and at most 5,900 us for the first row in fp8.")


@torch.no_grad()
def quality():
    model = models.checkpoint("smollm2")[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    text = TEXT.read_text(encoding="utf-8")
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
    reference = models.checkpoint("smollm2", torch.float32)[0](ids, use_cache=False).logits
    heading("Cache", f"Perplexity of {ids.shape[1]:,} tokens", "Same next token")
    row("float32, in PyTorch", f"{perplexity(reference, ids):.2f}", "100%")
    for cache_dtype in None, "fp8":
        logits = ktir.compile_generator(model, TOKENS, cache_dtype)(ids).logits
        same = (logits.argmax(-1) == reference.argmax(-1)).float().mean()
        row(cache_dtype or "float16", f"{perplexity(logits, ids):.2f}", f"{same:.1%}")


if __name__ == "__main__":
    tables = {"time": time, "perplexity": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[[], *tables], metavar="TABLE")
    for name in parser.parse_args().tables or tables:
        tables[name]()
