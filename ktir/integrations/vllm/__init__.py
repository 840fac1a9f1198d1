"""The plugin through which vLLM serves a model on the simulated card.

vLLM schedules, samples and speaks the OpenAI protocol, and the plugin takes the steps. vLLM imports
this file while it is itself half imported, so nothing here may import it.
"""

import os

VERSION = "0.36.0"
"""The one release of vLLM that the plugin fits. A worker's interface changes with each."""

MAX_SEQUENCES = 8
"""How many a server takes at once by default. Each doubling adds programs to compile."""


def select_platform() -> str | None:
    """Answers vLLM's search for a platform. A plugin beats CUDA, so it must be asked for."""
    is_wanted = os.environ.get("KTIR_VLLM", "0") not in ("", "0")
    return "ktir.integrations.vllm.platform.KtirPlatform" if is_wanted else None
