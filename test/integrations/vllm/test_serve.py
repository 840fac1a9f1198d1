"""`ktir serve` answers the `openai` client with a real checkpoint, which it downloads."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import openai
import psutil
import pytest
import torch
import transformers as hf

from ktir.integrations.vllm.serve import parse

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
CAPITALS |= {"Germany": "Berlin", "Egypt": "Cairo", "Greece": "Athens", "Russia": "Moscow"}


def test_it_keeps_to_this_machine_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    flags = parse([NAME, "--additional-config", '{"ktir": {"cores": 8}}'], {"cards": 2})
    assert flags.host == os.environ["VLLM_HOST_IP"] == "127.0.0.1"
    assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["KTIR_VLLM"] == "1"
    assert flags.additional_config == {"ktir": {"cores": 8, "cards": 2}}
    os.environ["VLLM_NO_USAGE_STATS"] = "0"
    assert parse([NAME, "--host", "::1"], {}).host == "::1"
    assert os.environ["VLLM_NO_USAGE_STATS"] == "0"


class Server:
    def __init__(self, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "ktir.tools.cli", "serve", NAME, "--strict"]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--max-model-len", "128"]
        command += ["--enable-prompt-tokens-details"]
        ours = "KTIR_VLLM", "VLLM_ENABLE_V1_MULTIPROCESSING"
        environment = {name: x for name, x in os.environ.items() if name not in ours}
        self.process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        self.url = f"http://127.0.0.1:{self.port}"
        web = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=web
        )

    def metric(self, name):
        """Gives one of vLLM's figures, or None if the server does not answer yet."""
        try:
            with build_opener(ProxyHandler({})).open(f"{self.url}/metrics") as page:
                lines = page.read().decode().splitlines()
        except OSError:
            return None
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vllm:{name}{{"))

    def wait_until(self, holds, seconds):
        deadline = time.monotonic() + seconds
        while not holds():
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)

    def resident_bytes(self):
        return sum(x.memory_info().rss for x in (self.process, *self.process.children(True)))

    def chat(self, text, **more):
        more = {"max_tokens": 8, "temperature": 0} | more
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(model=NAME, messages=messages, **more)

    def complete(self, prompt, **more):
        more = {"max_tokens": 1, "temperature": 0} | more
        return self.client.completions.create(model=NAME, prompt=prompt, **more)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "log"
    with path.open("w") as log:
        server = Server(log)
    try:
        server.wait_until(lambda: server.metric("num_requests_running") is not None, 900)
        assert "Compiling program 6 of 6" in path.read_text()
        yield server
    finally:
        children = server.process.children(True) if server.process.poll() is None else []
        server.process.terminate()
        server.process.wait(60)
        print(path.read_text()[-4000:])
    assert not psutil.wait_procs(children, timeout=30)[1]


def question(country):
    return f"What is the capital of {country}?"


def test_chat_whole_streamed_and_structured(server):
    text = server.chat(question("France")).choices[0].message.content
    pieces = [
        x.choices[0].delta.content or "" for x in server.chat(question("France"), stream=True)
    ]
    assert "Paris" in text and "".join(pieces) == text and len(pieces) > 4
    choice = {"structured_outputs": {"choice": ["Oslo", "Bern"]}}
    answer = server.chat(question("France"), extra_body=choice).choices[0].message.content
    assert answer in ("Oslo", "Bern")


def test_eight_clients_at_once(server):
    with ThreadPoolExecutor(8) as clients:
        answers = [*clients.map(server.chat, map(question, CAPITALS))]
    for capital, answer in zip(CAPITALS.values(), answers, strict=True):
        assert capital in answer.choices[0].message.content


def test_a_client_that_hangs_up_frees_its_place(server):
    before = server.metric("generation_tokens_total")
    endless = {"max_tokens": 80, "extra_body": {"ignore_eos": True}}
    with server.chat("Count.", stream=True, **endless) as stream:
        next(stream), next(stream)
    assert "Rome" in server.chat(question("Italy")).choices[0].message.content
    server.wait_until(lambda: server.metric("num_requests_running") == 0, 60)
    assert server.metric("generation_tokens_total") - before < 40
    assert server.metric("kv_cache_usage_perc") == 0


def test_refusals_say_why_and_the_server_lives_on(server):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    for message, ask in {
        "128": lambda: server.chat("word " * 200),
        "prompt_logprobs": lambda: server.chat("Hi", extra_body={"prompt_logprobs": 1}),
        "echo": lambda: server.complete("Hi", echo=True, logprobs=1),
        "vocabulary": lambda: server.complete([10**6]),
        "multimodal": lambda: server.chat(image),
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            ask()
    assert server.complete("The capital of France is").choices[0].text


def test_memory_stays_level_and_no_request_sees_anothers_cache(server):
    """There are more prompts than pages, so pages pass from one to the next, and most are hit."""
    prompts = torch.randint(100, 9000, (25, 65), generator=torch.manual_seed(0))
    prompts[:, :60] = prompts[0, :60]
    asked = prompts.repeat_interleave(8, 0)
    asked[:, -1] += torch.arange(200)

    def ask(ids):
        reply = server.complete(ids.tolist(), logprobs=0, extra_body={"return_token_ids": True})
        (choice,), cached = reply.choices, reply.usage.prompt_tokens_details.cached_tokens
        return choice.token_ids[0], choice.logprobs.token_logprobs[0], cached

    replies, sizes = [], []
    with ThreadPoolExecutor(8) as clients:
        for part in asked.split(40):
            replies += clients.map(ask, part)
            sizes.append(server.resident_bytes())
    assert sizes[-1] - sizes[1] < 32 << 20
    assert sum(cached for *_, cached in replies) == 64 * (200 - 25)

    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with torch.no_grad():
        cache = model(prompts[:, :-1], logits_to_keep=1).cache
        cache.batch_repeat_interleave(8)
        expected = model(asked[:, -1:], cache=cache).logits[:, 0].log_softmax(-1)
    errors = [abs(row[token] - x) for row, (token, x, _) in zip(expected, replies, strict=True)]
    assert max(errors) <= 0.05
    salted = server.complete(asked[-1].tolist(), extra_body={"cache_salt": "another tenant"})
    assert not salted.usage.prompt_tokens_details.cached_tokens
