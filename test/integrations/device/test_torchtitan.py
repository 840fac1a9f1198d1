"""torchtitan's trainer on two ranks. `make test-torchtitan` installs it and runs this."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

SCRIPT = Path(__file__).parent / "Inputs/titan.py"
OPTIONS = """
--model.name llama3 --model.flavor debugmodel --model.hf_assets_path tokenizer
--training.dataset c4_test --training.dataset_path corpus --training.steps 10
--training.local_batch_size 1 --training.seq_len 64 --lr_scheduler.warmup_steps 2
--metrics.log_freq 1 --debug.seed 0 --comm.train_timeout_seconds 600
--checkpoint.enable --checkpoint.folder checkpoints
"""


def write_text_and_tokenizer(folder):
    words = [f"w{n}" for n in range(32)]
    vocabulary = {word: n for n, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in "tokenizer", "corpus":
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(ends))
    draw = random.Random(0)
    rows = (json.dumps({"text": " ".join(draw.choices(words, k=40))}) for _ in range(64))
    (folder / "corpus/train.json").write_text("\n".join(rows))


def train(folder, device, ranks, *options):
    """Starts each rank with the environment that `torchrun` would give it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "OMP_NUM_THREADS": "1"}

    def run(rank):
        report = folder / f"{device}{rank}.json"
        command = [sys.executable, SCRIPT, report, device, *OPTIONS.split(), *options]
        env = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(report.read_text())

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torchtitan"), reason="`make test-torchtitan` runs it")
def test_the_debug_llama_trains_as_on_the_cpu(tmp_path):
    write_text_and_tokenizer(tmp_path)
    train(tmp_path, "cpu", 1, "--checkpoint.create_seed_checkpoint", "--job.dump_folder", "cpu")
    shutil.copytree(tmp_path / "cpu", tmp_path / "spyre")
    plain, ours = (train(tmp_path, x, 2, "--job.dump_folder", x) for x in ("cpu", "spyre"))
    expected = plain[0]["losses"]
    assert len(expected) == 10 and expected[-1] < expected[0] - 1
    for rank in ours:
        assert rank["losses"] == pytest.approx(expected, rel=2e-3)
        assert rank["macs"] > 10**7
