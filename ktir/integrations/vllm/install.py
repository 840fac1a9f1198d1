"""`python -m ktir.integrations.vllm.install` adds vLLM to this environment, without CUDA.

A pip extra cannot do that, since vLLM's wheel asks for CUDA's libraries and a torch of its own.
"""

import logging
import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, requires, version
from itertools import takewhile

from ktir.errors import Error
from ktir.integrations.vllm import VERSION

ALONE = f"vllm=={VERSION}", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"
"""The packages that are installed without their dependencies. xgrammar's include Triton."""


def install() -> int:
    """Gives pip's exit status."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    if status := subprocess.call([*pip, "--no-deps", *ALONE]):
        return status
    # vLLM lists what every platform needs, and then, from torch on, what CUDA does.
    common = takewhile(lambda line: not line.startswith("torch=="), requires("vllm") or ())
    wanted = [line for line in common if not line.startswith(("xgrammar", "compressed-tensors"))]
    return subprocess.call([*pip, *wanted, "compressed-tensors", f"torch=={version('torch')}"])


def require_vllm() -> None:
    """Raises, with the steps to take, unless the release that the plugin fits is installed."""
    try:
        if (found := version("vllm")).partition("+")[0] == VERSION:
            return
    except PackageNotFoundError:
        found = "none"
    raise Error(
        f"this needs vLLM {VERSION}, and found {found}. In a checkout, run `make vllm` and use "
        ".venv-vllm/bin/ktir. Otherwise install ktir's wheel in a new environment, since vLLM "
        "needs an older NumPy, and there run `python -m ktir.integrations.vllm.install`"
    )


def prepare_vllm() -> None:
    """Chooses the plugin, and keeps vLLM to this machine. Call it before vLLM is imported."""
    require_vllm()
    os.environ["KTIR_VLLM"] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or vLLM finds one by a public DNS server


def quiet_level() -> str:
    """Gives the level of vLLM's log while a model is sized. The user's own setting wins."""
    return os.environ.get("VLLM_LOGGING_LEVEL", "CRITICAL").upper()


def prepare_vllm_quietly() -> None:
    """Also stops vLLM from logging, as it is imported, each GPU library that it lacks.

    Every engine sets the level again, so a server that is started later still logs.
    """
    prepare_vllm()
    if "vllm" not in sys.modules:
        logging.getLogger("vllm").setLevel(quiet_level())


if __name__ == "__main__":
    sys.exit(install())
