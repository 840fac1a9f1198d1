"""torchtitan's own `main` on one rank, which writes the losses and the work of the device.

titan.py REPORT cpu|spyre ARGUMENTS...
"""

import json
import runpy
import sys
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule

report, device = Path(sys.argv.pop(1)), sys.argv.pop(1)
if device == "spyre":
    import ktir.spyre
else:
    # torchtitan assumes CUDA where it finds no accelerator, and asks every device for its memory.
    torch._utils._get_available_device_type = lambda: "cpu"

    # Gloo has no `PREMUL_SUM`, which FSDP would use for this factor.
    def divide_apart(module, factor, divide=FSDPModule.set_gradient_divide_factor):
        divide(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_apart
    vars(torch.cpu).update(
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: defaultdict(int),
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
        current_device=lambda: 0,
    )

from torchtitan.components.metrics import BaseLogger  # noqa: E402

losses = []
BaseLogger.log = lambda _, metrics, step: losses.append(metrics["loss_metrics/global_avg_loss"])
with ktir.profile() if device == "spyre" else nullcontext() as profile:
    runpy.run_module("torchtitan.train", run_name="__main__")
macs = sum(each.report().to_dict()["macs"] for each in profile.programs) if profile else 0
report.write_text(json.dumps({"losses": losses, "macs": macs}))
