"""`ktir.size`: how many cards a model needs, from the plans that would serve or train it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from math import inf
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

from ktir.dialect.context import mlir_context
from ktir.errors import Error, UnsupportedError
from ktir.integrations.vllm import MAX_SEQUENCES
from ktir.runtime.compilation import log
from ktir.runtime.settings import settings_for
from ktir.sizing import batches, load, training
from ktir.sizing.costs import Costs
from ktir.sizing.load_result import LoadSizing
from ktir.sizing.members import Member, member_of
from ktir.sizing.result import DTYPES, Row, Sizing
from ktir.sizing.servers import Servers
from ktir.sizing.trace_file import read_trace
from ktir.sizing.traffic import Poisson, Trace, Traffic
from ktir.sizing.training_result import METHODS, TrainingSizing
from ktir.support.files import StrPath
from ktir.target import Target

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.workloads import Workloads

_POISSON = {"prompt": 1024, "output": 64, "requests": 200, "seed": 0}
_TUNING = {"replicas": 1, "accumulate": 1, "lora_rank": 16, "checkpointing": False}
_MOST_TOKENS = 10**8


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
    """Model each combination of the values given. No weights are loaded.

    With a `rate` or a `trace`, it models a server under that load, and needs vLLM. With `train`,
    it models a step of fine-tuning.

    Args:
        model: A Hugging Face name, folder, config or model, or a PEFT adapter. Any other model is
            given as `(model, args)`, as a function that returns that, or as `"FILE.py:FUNCTION"`.
            A list of models shares the cards.
        cards: Numbers of cards. Under load, they are those of one replica.
        batch: Numbers of sequences that are served at once. It is 1 or that of the example, or
            under load at most 8.
        context: Their lengths in tokens: 2048, or under load at most that of the longest request.
        quantize: Formats as for `ktir.compile`, with `None` or `"none"` for the model's own.
        first_token_ms: A limit on the time to the first token, for choosing the fewest cards.
            Under load, it is on the 99th percentile.
        next_token_ms: One on the time between tokens.
        rate: Requests a second. They are Poisson arrivals, or else the trace at this mean rate.
        prompt: The tokens in each Poisson request (1024).
        output: The tokens in each answer (64).
        requests: How many of them one replica gets (200).
        seed: That of their times (0).
        trace: A CSV file of requests, with the columns `time`, `prompt` and `output`.
        train: `"full"`, `"lora"` or a list of them. `True` stands for both.
        replicas: Numbers of copies of the model that divide a batch in training (1).
        accumulate: As for `ktir.compile_training` (1).
        lora_rank: That of the adapters on every linear layer, unless the model has its own (16).
        checkpointing: Whether each layer's activations are worked out again in the backward pass.
        dtype: `"float16"`, `"bfloat16"` or `"float32"`. It is float16, or under load that which
            `ktir serve` would take.
        cache_dtype: As for `ktir.compile_generator`.
        tp_plan: As for `ktir.compile`.
        target: As for `ktir.compile`.
    """
    stated = replicas, accumulate, lora_rank, checkpointing
    tuning: dict[str, object] = dict(zip(_TUNING, stated, strict=True))
    serving = {"rate": rate, "trace": trace, "cache_dtype": cache_dtype}
    limits = {"first_token_ms": first_token_ms, "next_token_ms": next_token_ms}
    for name in (k for k, x in (serving | limits if train else tuning).items() if x is not None):
        raise Error(
            f"{name} {'does not apply to training' if train else 'applies only with train'}"
        )
    poisson = {"prompt": prompt, "output": output, "requests": requests, "seed": seed}
    traffic = _traffic(rate, trace, {name: x for name, x in poisson.items() if x is not None})
    swept: dict[str, list[Any]] = {} if traffic is None else {"rate": _rates(rate, traffic)}
    given = {"batch": batch, "context": context}
    batch = (MAX_SEQUENCES if traffic else 1) if batch is None else batch
    context = (traffic.longest if traffic else 2048) if context is None else context
    counts = {"cards": cards, "batch": batch, "context": context}
    swept |= {name: _counts(name, values) for name, values in counts.items()}
    if traffic and traffic.longest > min(swept["context"]):
        raise Error(f"the context must hold the longest request, of {traffic.longest:,} tokens")
    swept["quantize"] = _listed(["none" if x is None else x for x in _listed(quantize)])
    if not swept["quantize"]:
        raise Error("quantize must list at least one format")
    if dtype not in (None, *DTYPES):
        raise Error(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")
    if train:
        tuning = _TUNING | {name: x for name, x in tuning.items() if x is not None}
        swept = _trainings(train, tuning, swept)
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < inf):
            raise Error(f"{name} must be a number that is not negative, but is {limit!r}")
    for count, format in product(swept["cards"], swept["quantize"]):
        settings_for(None, target, cards=count, quantize=None if format == "none" else format)

    models, card = model if isinstance(model, list) else [model], target or Target()
    if not (members := [member_of(each, cache_dtype, dtype) for each in models]):
        raise Error("the list of models is empty")

    def format_of(quantize: str) -> str:
        return " and ".join(dict.fromkeys(each.format(quantize) for each in members))

    if not (traffic or train):
        if all(each.batch for each in members):
            if given["context"] is not None:
                raise Error("context applies only to a Hugging Face model of text")
            swept["context"] = [None]
        if given["batch"] is None and members[0].batch:
            swept["batch"] = [members[0].batch]
        with mlir_context():
            of_batch = batches.sizer(members, tp_plan, card)
            rows = _sweep(swept, format_of, dict.fromkeys(batches.FIGURES), of_batch)
            left_out = (x for each in members for x in each.workloads.left_out(sees_images=True))
            return Sizing(rows, limits, tuple(left_out))

    workloads = _language_model(members)
    if traffic and not dtype and (served := Servers(workloads, card).default_dtype) != "float16":
        workloads = _language_model(members := [member_of(models[0], cache_dtype, served)])
    if traffic is None:
        with mlir_context():
            of_step = training.sizer(workloads, tuning, tp_plan, card)
            rows = _sweep(swept, format_of, dict.fromkeys(training.FIGURES), of_step)
            return TrainingSizing(rows, {}, tuple(workloads.left_out(sees_images=False)))

    costs = cache(lambda format, n: Costs(workloads.skeleton, n, format, tp_plan, card))

    servers = Servers(workloads, card)

    @cache
    def deployment(cards: int, batch: int, context: int, quantize: str) -> load.Deployment:
        replica = servers.replica(cards, batch, context, costs(quantize, cards))
        return load.Deployment(replica, traffic, cards, batch)

    def under_load(row: Row) -> Row:
        chosen = deployment(*(row[name] for name in (*counts, "quantize")))
        return chosen.figures(row["rate"], limits, card)

    with mlir_context():
        unknown = {"replicas": 1, "sustained": False} | dict.fromkeys(load.FIGURES)
        rows = _sweep(swept, format_of, unknown, under_load)
        return LoadSizing(rows, limits, tuple(workloads.left_out(sees_images=False)))


def _language_model(members: Sequence[Member]) -> "Workloads":
    if len(members) > 1 or members[0].batch:
        raise UnsupportedError("a rate, a trace or training needs one Hugging Face model of text")
    return cast("Workloads", members[0].workloads)


def _sweep(
    swept: Mapping[str, list[Any]],
    format_of: Callable[[str], str],
    unknown: Row,
    figures: Callable[[Row], Row],
) -> list[Row]:
    """Gives a row for each combination."""
    rows: list[Row] = [dict(zip(swept, x, strict=True)) for x in product(*swept.values())]
    for number, row in enumerate(rows, start=1):
        choice = ", ".join(f"{name} {value}" for name, value in row.items())
        log.info("Sizing %d of %d: %s", number, len(rows), choice)
        row["format"] = format_of(row["quantize"])
        row |= {"fits": False, "reason": None} | unknown
        try:
            row |= figures(row)
        except Error as error:
            row["reason"] = str(error).partition("\n")[0]
    return rows


def _trainings(
    train: object, tuning: Mapping[str, object], swept: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """Adds the methods and the replicas to what is swept, and refuses a bad option of training."""
    methods = _listed([*METHODS] if train is True else train)
    if not all(isinstance(each, str) and each in METHODS for each in methods):
        raise Error(f"train must be {' or '.join(METHODS)}, or a list of them, but is {train!r}")
    if swept["quantize"] != ["none"]:
        raise Error("quantize does not apply to training")
    for name in "accumulate", "lora_rank":
        if type(value := tuning[name]) is not int or value < 1:
            raise Error(f"{name} must be a positive whole number, but is {value!r}")
    if type(tuning["checkpointing"]) is not bool:
        raise Error(f"checkpointing must be True or False, but is {tuning['checkpointing']!r}")
    return {"train": methods, "replicas": _counts("replicas", tuning["replicas"]), **swept}


def _traffic(rate: object, trace: StrPath | None, given: dict[str, int]) -> Traffic | None:
    if given and (rate is None or trace is not None):
        raise Error(f"{next(iter(given))} is for Poisson arrivals, so give a rate and no trace")
    if trace is not None:
        if not isinstance(trace, str | PathLike):
            raise Error(f"trace must be the path of a CSV file, but is {trace!r}")
        return read_trace(trace)
    for name, value in given.items():
        least = 0 if name == "seed" else 1
        if type(value) is not int or value < least:
            raise Error(f"{name} must be a whole number of at least {least}, but is {value!r}")
    traffic = Poisson(*(_POISSON | given).values())
    if (tokens := traffic.count * traffic.longest) > _MOST_TOKENS:
        raise Error(f"the requests have {tokens:,} tokens, but at most {_MOST_TOKENS:,} can be run")
    return None if rate is None else traffic


def _rates(values: object, traffic: Traffic) -> list[float | None]:
    if values is None:
        return [traffic.rate]
    rates = _listed(values)
    if not rates or not all(isinstance(x, int | float) and 1e-6 <= x <= 1e9 for x in rates):
        raise Error(f"rate must be numbers from 0.000001 to 1,000,000,000, but is {values!r}")
    if isinstance(traffic, Trace) and traffic.rate is None:
        raise Error("the trace's requests all come at once, so it cannot be given a rate")
    return list(dict.fromkeys(map(float, rates)))


def _listed(values: object) -> list[Any]:
    given = values if isinstance(values, list | tuple | range) else [values]
    return list({repr(each): each for each in given}.values())  # a wrong one may have no hash


def _counts(name: str, values: object) -> list[int]:
    if not (counts := _listed(values)) or not all(type(n) is int and n > 0 for n in counts):
        raise Error(f"{name} must be positive whole numbers, but is {values!r}")
    return counts
