"""Plan one block of experts of three published models, from decoding to long prompts.

    python benchmarks/experts.py [--quantize int8]

Times are modelled. The last column is the share of the time in ops for which the cost model
extrapolates. Exits with 1 if a figure is over its limit.
"""

import argparse
import sys
import tempfile
from math import inf
from pathlib import Path

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers.workloads import expert_block

TOKENS = (1, 8, 32, 512, 4096)
# The most milliseconds in float16, for each count of tokens
LIMITS = {
    "Mixtral 8x7B": (6.3, 21.2, 21.2, 28.5, 110),
    "Qwen3-30B-A3B": (0.8, 6.2, 9.6, 12.5, 40),
    "Granite 4 H Small": (1.9, 10.4, 10.7, 13.5, 60),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=("int8", "fp8"))
    quantize, met = parser.parse_args().quantize, True
    print(
        f"{'':20}{'tokens':>7}{'ms':>9}{'work / useful':>15}{'weights, GB':>13}{'extrapolated':>14}"
    )
    for name, limits in LIMITS.items():
        for tokens, most_ms in zip(TOKENS, limits, strict=True):
            program = ktir.compile(*expert_block(name, tokens), strict=True, quantize=quantize)
            with tempfile.TemporaryDirectory() as folder:
                program.export_superdsc(folder)
                ktir.superdsc.verify(folder)
            report = program.report().to_dict()
            time_us, work = report["time_us"], 1 + report["wasted_macs"] / report["macs"]
            share = sum(op["time_us"] for op in report["ops"] if op["extrapolated"]) / time_us
            is_within = time_us <= 1000 * (inf if quantize else most_ms)
            figures = f"{time_us / 1000:9.2f}{work:15.2f}{report['weight_bytes'] / 1e9:13.2f}"
            verdict = "" if is_within else "  over its limit"
            print(f"{name:20}{tokens:7}{figures}{share:14.0%}{verdict}", flush=True)
            met &= is_within
    sys.exit(not met)


if __name__ == "__main__":
    main()
