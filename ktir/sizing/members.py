"""The kinds of model that `ktir.size` takes, each opened as something that traces its programs."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, NamedTuple, cast

from ktir.errors import Error, UnsupportedError
from ktir.support.collector import paused_collector
from ktir.support.plugins import FACTORY

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.workloads import Workloads
    from ktir.integrations.workload import Calls


class Member(NamedTuple):
    """One of the models on the cards."""

    name: str
    workloads: "Workloads | Calls"
    dtype: str
    is_text: bool
    """Whether it is a Hugging Face model of text. Only such a model has a context."""
    default_batch: int = 1

    def format(self, quantize: str) -> str:
        """Names the formats that its linear layers are held in."""
        if (own := self.workloads.skeleton.format) and quantize == "int4":
            own = own.replace("int4 widened to float16", "int4")  # it keeps its own 4 bits
        formats = dict.fromkeys(x for x in (own, quantize) if x and x != "none")
        return ", the rest in ".join(formats) or self.dtype


@paused_collector()
def member_of(model: object, cache_dtype: str | None, dtype: str | None) -> Member:
    """Opens anything that `ktir.size` takes as one model."""
    from ktir.frontend import sources
    from ktir.integrations.workload import Calls

    name = fspath(model) if isinstance(model, str | PathLike) else ""
    if factory := FACTORY.fullmatch(name):
        example = sources.from_factory(*factory.groups())
    elif name.lower().endswith(".pt2"):
        example = sources.from_archive(name)
    elif name or hasattr(getattr(model, "config", model), "model_type"):
        from ktir.integrations.hugging_face.workloads import workloads_of

        found = workloads_of(model, cache_dtype, dtype or "float16")
        name = name or getattr(model, "config", model).model_type  # type: ignore[attr-defined]
        return Member(name, found, dtype or "float16", is_text=not isinstance(found, Calls))
    elif made := sources.example_in(sources.made_by(model)):
        example = made
    else:
        raise Error(
            "model must be a Hugging Face name, folder, config or model, a tuple (model, args), a "
            f"function that gives one, or a list of these; it is a {type(model).__name__}"
        )
    calls = Calls(example, dtype)
    name = name or type(example.model).__name__
    return Member(name, calls, calls.dtype, is_text=False, default_batch=calls.batch)


def language_model(members: Sequence[Member]) -> "Workloads":
    """Gives the one model of text that can be sized under load or for training, or raises."""
    if len(members) > 1 or not members[0].is_text:
        raise UnsupportedError("a rate, a trace or training needs one Hugging Face model of text")
    return cast("Workloads", members[0].workloads)
