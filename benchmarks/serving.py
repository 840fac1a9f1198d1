"""Plan attention, Granite 8B layers and Mamba-2 layers at the sizes at which they are served.

    python benchmarks/serving.py

Times are modelled, and traffic is counted from the exported SuperDSC files. Exits with 1 if a
figure is over its limit.
"""

import sys
import tempfile
from functools import partial
from math import inf
from pathlib import Path

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers import workloads
from helpers.traffic import exported_traffic

attention, layers = workloads.causal_attention, workloads.granite_layers
cached, mamba = workloads.cached_granite_layers, workloads.mamba_layer

# (workload, most milliseconds, most traffic over the least)
LIMITS = {
    "causal attention, 2,048": (partial(attention, 2048), 2.4, 3),
    "causal attention, 8,192": (partial(attention, 8192), 32, 3),
    "causal attention, 32,768": (partial(attention, 32768), 520, 4),
    "causal attention, 131,072": (partial(attention, 131072), 7222, inf),
    "Granite layer, 512": (partial(layers, 512, 1), 4.2, inf),
    "Granite layer, 8,192": (partial(layers, 8192, 1), 102, inf),
    "Granite layer, 32,768": (partial(layers, 32768, 1), 850, inf),
    "Granite layer, 512 against 32,768": (partial(cached, 1, 512, 32768), 24, inf),
    "Granite, 40 layers, 32,768": (partial(layers, 32768, 40), 40 * 850, inf),
    "Granite, 2 layers, 32 against 4,096": (partial(cached, 32, 1, 4096, 2), 2 * 7.8, inf),
    "Granite, 3 layers, 32 against 4,096": (partial(cached, 32, 1, 4096, 3), 3 * 7.8, inf),
    "Mamba-2 of Tiny, 4,096": (partial(mamba, 4096), 33.4, inf),
    "Mamba-2 of Small, 4,096": (partial(mamba, 4096, 4096), 82.4, inf),
    "Mamba-2 of Small, 4,096, fast_math": (partial(mamba, 4096, 4096), 32, inf),
    "Mamba-2 of Small, 32,768": (partial(mamba, 32768, 4096), inf, inf),
    "BERT, 8 x 512, fast_math": (workloads.bert_batch, inf, 3.5),
}


def main() -> None:
    print(f"{'':38}{'ms':>10}{'time / floor':>14}{'traffic / least':>17}{'GB':>7}")
    met = True
    for name, (build, most_ms, most_traffic) in LIMITS.items():
        program = ktir.compile(*build(), strict=True, fast_math="fast_math" in name)
        report = program.report().to_dict()
        with tempfile.TemporaryDirectory() as folder:
            program.export_superdsc(folder)
            ktir.superdsc.verify(folder)
            traffic = exported_traffic(folder) / report["min_ddr_bytes"]
        time_us, size = report["time_us"], report["memory_bytes"] / 1e9
        is_within = time_us <= most_ms * 1000 and traffic <= most_traffic
        figures = f"{time_us / 1000:10.2f}{time_us / report['floor_us']:14.2f}{traffic:17.2f}"
        print(f"{name:38}{figures}{size:7.1f}{'' if is_within else '  over its limit'}", flush=True)
        met &= is_within
    sys.exit(not met)


if __name__ == "__main__":
    main()
