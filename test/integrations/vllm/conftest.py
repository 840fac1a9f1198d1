"""These tests need the environment of `make vllm`, and `make test-vllm` runs them."""

import os

import pytest

os.environ |= {"KTIR_VLLM": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # since each process takes long to import it


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Saves a model and gives an engine for it, which by default compiles only what it meets."""
    from vllm import LLM

    def start(model, options={}, tokenizer=None, files={}, **flags):  # noqa: B006
        folder = tmp_path_factory.mktemp("model")
        for each in filter(None, (model, tokenizer)):
            each.save_pretrained(folder)
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        flags = {"enforce_eager": True, "skip_tokenizer_init": not tokenizer} | flags
        return LLM(str(folder), additional_config={"ktir": options}, **flags)

    return start
