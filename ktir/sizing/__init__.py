"""`ktir.size`: how many cards a model needs, from the plans that would serve or train it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ktir.errors import Error
from ktir.sizing.batches import size_batches
from ktir.sizing.load import size_under_load
from ktir.sizing.result import Sizing
from ktir.sizing.sweep import Sweep, counts, listed
from ktir.sizing.training import size_training
from ktir.support.files import StrPath
from ktir.target import Target


def size(
    model: object,
    cards: int | Sequence[int] = (1, 2, 4, 8),
    batch: int | Sequence[int] | None = None,
    context: int | Sequence[int] | None = None,
    quantize: str | Sequence[str | None] | None = None,
    *,
    first_token_ms: float | None = None,
    next_token_ms: float | None = None,
    rate: float | Sequence[float] | None = None,
    prompt: int | None = None,
    output: int | None = None,
    requests: int | None = None,
    seed: int | None = None,
    trace: StrPath | None = None,
    train: bool | str | Sequence[str] | None = None,
    replicas: int | Sequence[int] | None = None,
    accumulate: int | None = None,
    lora_rank: int | None = None,
    checkpointing: bool | None = None,
    dtype: str | None = None,
    cache_dtype: str | None = None,
    tp_plan: object = None,
    target: Target | None = None,
) -> Sizing:
    """Model a deployment for each combination of the values given. No weights are loaded.

    By default it models a fixed batch. With a `rate` or a `trace`, it models a server under that
    load, and needs vLLM. With `train`, it models a step of fine-tuning.

    Args:
        model: A Hugging Face name, folder, config or model, or a PEFT adapter. Any other model is
            given as `(model, args)`, as a function that returns that, or as `"FILE.py:FUNCTION"`.
            A list of models shares the cards.
        cards: The numbers of cards to try. Under load, they are the cards of one replica.
        batch: The numbers of sequences that are served at once. The default is 1, or the batch
            of the example. Under load it is the most that run at once, and the default is 8.
        context: The lengths of the sequences, in tokens. The default is 2048, or under load the
            length of the longest request.
        quantize: Formats as for `ktir.compile`, with `None` or `"none"` for the model's own.
        first_token_ms: A limit on the time to the first token, for choosing the fewest cards.
            Under load, it is a limit on the 99th percentile.
        next_token_ms: A limit on the time between tokens, which is used in the same way.
        rate: Requests a second. They are Poisson arrivals, or else the trace at this mean rate.
        prompt: The tokens in each Poisson request (1024).
        output: The tokens in each answer (64).
        requests: How many Poisson requests one replica gets (200).
        seed: The seed for their times of arrival (0).
        trace: A CSV file of requests, with the columns `time`, `prompt` and `output`.
        train: `"full"`, `"lora"` or a list of them. `True` stands for both.
        replicas: The numbers of copies of the model that divide a batch in training (1).
        accumulate: As for `ktir.compile_training` (1).
        lora_rank: The rank of the adapter on each linear layer, unless the model has its own (16).
        checkpointing: Whether each layer's activations are worked out again in the backward pass.
        dtype: `"float16"`, `"bfloat16"` or `"float32"`. The default is float16, or under load
            what `ktir serve` would choose.
        cache_dtype: As for `ktir.compile_generator`.
        tp_plan: As for `ktir.compile`. Each model in a list takes the patterns that match it.
        target: As for `ktir.compile`.
    """
    limits = {"first_token_ms": first_token_ms, "next_token_ms": next_token_ms}
    poisson = _given(prompt=prompt, output=output, requests=requests, seed=seed)
    tuning = _given(
        replicas=replicas, accumulate=accumulate, lora_rank=lora_rank, checkpointing=checkpointing
    )
    if train:
        serving = _given(rate=rate, trace=trace, cache_dtype=cache_dtype, **limits)
        _refuse(serving, "does not apply to training")
    else:
        _refuse(tuning, "applies only with train")
    if rate is None or trace is not None:
        _refuse(poisson, "is for Poisson arrivals, so give a rate and no trace")
    sweep = Sweep(
        models=model if isinstance(model, list) else [model],
        cards=counts("cards", cards),
        batch=None if batch is None else counts("batch", batch),
        context=None if context is None else counts("context", context),
        quantize=listed(["none" if x is None else x for x in listed(quantize)]),
        limits=limits,
        dtype=dtype,
        cache_dtype=cache_dtype,
        tp_plan=tp_plan,
        target=Target() if target is None else target,
    )
    if train:
        return size_training(sweep, train, **tuning)
    if rate is not None or trace is not None:
        return size_under_load(sweep, rate, trace, poisson)
    return size_batches(sweep)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _refuse(arguments: Mapping[str, object], reason: str) -> None:
    if arguments:
        raise Error(f"{next(iter(arguments))} {reason}")
