"""Compile a transformer block, run it, compare it with PyTorch, and write what was made.

python examples/demo.py OUT
ktir report examples/demo.py:block
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ktir


class Block(nn.Module):
    def __init__(self, width: int = 512, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def block() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Block().half().eval(), (torch.randn(1, 256, 512).half(),)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile, run and export a transformer block.")
    parser.add_argument("out", type=Path, help="a folder for the page and the bundles")
    out = parser.parse_args().out

    model, (x,) = block()
    program = ktir.compile(model, (x,), strict=True)
    report = program.report()
    print(report)

    ours = program(x).float()
    with torch.no_grad():
        reference = copy.deepcopy(model).float()(x.float())
    error = ((ours - reference).abs().max() / reference.abs().max()).item()
    print(f"\nError of the simulated run against PyTorch in float32: {error:.1e}")

    report.write_html(out / "report.html", title="Transformer block")
    program.export_superdsc(out / "superdsc")
    program.export_ktir(out / "ktir")
    print(f"Wrote report.html, superdsc/ and ktir/ in {out}")
    return 0 if error <= 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
