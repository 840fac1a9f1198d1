"""A generator: an object with all the state of a model, but whose `forward` runs programs."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calling.calls import GLOBAL_HOOKS
from ktir.frontend.capture.nesting import outside_tracers
from ktir.frontend.python_state.snapshot import TRACING, Key, Snapshot
from ktir.frontend.quantised.compressed import staying_compressed
from ktir.frontend.tensors import TorchTensor
from ktir.integrations.hugging_face.generation import Engine, Setup
from ktir.integrations.hugging_face.media import FEATURES, is_sizes, prepare_towers
from ktir.integrations.hugging_face.sequence import CardCache, atomically
from ktir.support.collector import paused_collector
from ktir.support.host import Digests, HostTensor, one_look

_HOOKS = [name for name in vars(nn.Module()) if "hook" in name and "is_full" not in name]
_SAME_AS_OURS = (None, "dynamic", "static")
_KEPT_STATES = 4
_WEIGHTS = ContextVar[Digests]("weights")
"""The hashes of the weights that the running call of the user's has looked at."""

_T = TypeVar("_T")


class _StandIn:
    """A stand-in for a module. The two share one `__dict__`, so they cannot drift apart."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "forward":
            raise Error(
                "a generator's forward cannot be replaced; replace the model's, or add a hook"
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error("a generator cannot be copied or pickled; copy its model, and compile the copy")


def _stand_in(module: nn.Module, **members: object) -> Any:
    kind = type(module)
    members |= {"__module__": kind.__module__, "__doc__": kind.__doc__}
    stand_in: Any = object.__new__(type(kind.__name__, (_StandIn, kind), members))
    object.__setattr__(stand_in, "__dict__", vars(module))
    return stand_in


def _in_place_of(
    method: Callable[..., object], run: Callable[[dict[str, object]], Any]
) -> Callable[..., object]:
    """Gives a function with the signature of a method, which `generate` reads."""
    names = list(inspect.signature(method).parameters)

    def call(*args: object, **kwargs: object) -> object:
        given = dict(zip(names, args, strict=False)) | kwargs
        as_dict = given.pop("return_dict", None) is not False
        result = run({name: value for name, value in given.items() if value is not None})
        return result if as_dict else result.to_tuple()

    return wraps(method)(partial(_one_call, call))


class _Engines:
    """Keeps an engine that fits the model as it is now."""

    def __init__(self, model: object, setup: Setup) -> None:
        self._model, self._setup, self._lock = model, setup, threading.RLock()
        self._bare: Any = object.__new__(type(model))
        """The model without what only Python uses, so that changing that compiles nothing."""
        self._left_out = {name: OrderedDict[int, Callable[..., object]]() for name in _HOOKS}
        self._engine: Engine | None = None
        self._known: dict[Key, Engine] = {}
        self.calls = 0

    def run(self, method: Callable[[Engine, Any], _T], given: object) -> _T:
        """Between steps `generate` runs the user's code, so only weights are taken to stay."""
        weights = _WEIGHTS.get({})
        with self._lock, one_look(known := dict(weights)):
            self.calls += 1
            result = method(self.current(), given)
        weights |= {x: seen for x, seen in known.items() if _is_weight(x)}
        return result

    def current(self) -> Engine:
        roots = [self._bare, GLOBAL_HOOKS]
        with self._lock, TRACING, paused_collector():
            own = vars(self._bare)
            own.clear()
            own.update(vars(self._model), **self._left_out, generation_config=None)
            own.pop("prepare_inputs_for_generation", None)
            self._bare.__class__ = type(self._model)
            if self._engine is None or not self._engine.snapshot.is_current(roots):
                snapshot = Snapshot(roots)
                engine = self._known.pop(snapshot.key, None) or Engine(self._bare, self._setup)
                engine.follow(snapshot)
                self._setup.program.entries = engine.entries
                self._engine = self._known[snapshot.key] = engine
                if len(self._known) > _KEPT_STATES:
                    del self._known[next(iter(self._known))]
            return self._engine


def _is_weight(source: HostTensor) -> bool:
    return isinstance(source, TorchTensor) and isinstance(source.tensor, nn.Parameter)


def generator_of(model: Any, setup: Setup) -> Any:
    """Makes a stand-in for a model, whose `forward` runs on the card.

    transformers' own `generate` still drives it. The functions below replace the few methods by
    which `generate` would reach PyTorch or make a cache of its own.
    """
    kind: Any = type(model)
    if isinstance(model, _StandIn):
        raise Error("this is a generator already; give compile_generator its model")
    if not issubclass(kind, GenerationMixin) and hasattr(kind, "generate"):
        return _wrapper_of(model, setup)
    if not issubclass(kind, GenerationMixin) or not model.can_generate():
        raise Error(f"expected a Hugging Face model that can generate, but got a {kind.__name__}")
    if takes_images := model._supports_mm_encoder_outputs():
        prepare_towers(model, model.get_decoder())
    engines = _Engines(model, setup)
    engines.current()  # which refuses a model that no call would work for
    towers = _with_towers(model, engines)

    def encode_media(_: object, given: dict[str, Any]) -> Any:
        if FEATURES in given:  # transformers would add to the caller's dictionary
            given[FEATURES] = dict(given[FEATURES] or {})
        return kind._prepare_multimodal_encoder_kwargs_for_generation(towers, given)

    def run(given: dict[str, object]) -> object:
        if takes_images and not model.config.is_encoder_decoder:
            # The tower takes the pixels, but `forward` may read the images' sizes too.
            sizes = {name: x for name, x in given.items() if is_sizes(x)}
            given = sizes | encode_media(None, given)
        return engines.run(Engine.forward, given)

    forward = _in_place_of(model.forward, run)

    def call(self: nn.Module, *args: object, **kwargs: object) -> object:
        # compressed-tensors has a hook on the model that would widen all of its weights.
        with staying_compressed() if self._forward_pre_hooks else nullcontext():
            return _one_call(self._call_impl, *args, **kwargs)

    def generate(self: object) -> Callable[..., object]:
        """Binds the model's `generate` to the stand-in, and checks that it calls our `forward`."""
        own = vars(self).get("generate", kind.generate)
        if isinstance(own, partial) and own.keywords.get("model") is model:
            own = partial(own, model=self)  # a checkpoint's own way of generating
        elif own is kind.generate or getattr(own, "__self__", None) is model:
            own = getattr(own, "__func__", own).__get__(self)
        else:
            raise UnsupportedError("the model's generate was replaced, so it would run PyTorch")

        def checked(*args: object, **kwargs: object) -> object:
            before, result = engines.calls, own(*args, **kwargs)
            if engines.calls == before:
                raise UnsupportedError(f"{kind.__name__} generates without calling its forward")
            return result

        return wraps(own)(partial(_one_call, checked))

    def candidates(self: Any, *args: object, **kwargs: object) -> object:
        """Keeps the guesses of prompt lookup within the length that the cache has room for."""
        guesser = kind._get_candidate_generator(self, *args, **kwargs)
        if isinstance(guesser, PromptLookupCandidateGenerator):
            guess, most = guesser.get_candidates, setup.lender.max_length

            def within_room(ids: torch.LongTensor, **options: object) -> tuple[Tensor, None]:
                return guess(ids, **options)[0][:, : max(most, ids.shape[1])], None

            vars(guesser)["get_candidates"] = within_room
        return guesser

    def prepare_cache(
        self: Any, config: GenerationConfig, arguments: dict[str, object], *_: object, **__: object
    ) -> None:
        wanted = config.cache_implementation
        is_default = wanted == self.generation_config.cache_implementation != "quantized"
        if wanted not in _SAME_AS_OURS and not is_default:
            raise UnsupportedError(f"the cache is on the card, so it cannot be {wanted!r}")
        if arguments.get("cache") is None and config.use_cache is not False:
            arguments["cache"] = engines.current().new_cache()

    def get_encoder(self: Any, modality: str | None = None) -> object:
        if modality is not None or not self.config.is_encoder_decoder:
            return kind.get_encoder(self, modality)
        encoder = model.get_encoder()
        encode = _in_place_of(encoder.forward, partial(engines.run, Engine.encode))
        # Its hooks are part of its program, so a call goes straight to that.
        return _stand_in(encoder, forward=property(lambda _: encode), __call__=staticmethod(encode))

    return _stand_in(
        model,
        __call__=call,
        forward=property(lambda _: forward),
        generate=property(generate),
        program=property(lambda _: setup.program),
        get_encoder=get_encoder,
        _prepare_cache_for_generation=prepare_cache,
        _prepare_multimodal_encoder_kwargs_for_generation=encode_media,
        _get_candidate_generator=candidates,
    )


def _with_towers(model: Any, engines: _Engines) -> object:
    """Gives the model as `generate` is to see it while it gets the features of images."""

    def base_model(_: object) -> object:
        base, methods = model.base_model, {}
        for modality in model.input_modalities:
            if method := getattr(base, name := f"get_{modality}_features", None):
                run = partial(engines.run, partial(Engine.features, modality=modality))
                methods[name] = _in_place_of(method, run)
        return SimpleNamespace(**methods)

    return _stand_in(model, base_model=property(base_model))


def _wrapper_of(wrapper: Any, setup: Setup) -> Any:
    """Gives a wrapper, such as a `PeftModel`, in which a generator is in the place of its model.

    The wrapper's own code runs in Python. Its adapters are modules of the model, and are compiled.
    """
    kind = type(wrapper).__name__
    modules: Any = wrapper.named_modules() if isinstance(wrapper, nn.Module) else ()
    path, model = next(((p, x) for p, x in modules if isinstance(x, GenerationMixin)), ("", None))
    if model is None:
        raise Error(f"expected a Hugging Face model that can generate, but got a {kind}")
    inside = {*wrapper.get_submodule(path).parameters()}
    if outside := [name for name, x in wrapper.named_parameters() if x not in inside]:
        raise UnsupportedError(
            f"{kind} computes with {outside[0]} outside its model, as prompt learning does, and "
            "that would run in PyTorch; use an adapter within the layers, such as LoRA"
        )

    def holding(parent: nn.Module, name: str, child: object) -> Any:
        original = parent._modules[name]

        def get(_: object) -> object:
            if parent._modules.get(name) is not original:
                raise Error(f"the {kind} has another model now; compile it again")
            return child

        return _stand_in(parent, **{name: property(get)})

    stand_in, names = generator_of(model, setup), path.split(".")
    while names:
        name = names.pop()
        stand_in = holding(wrapper.get_submodule(".".join(names)), name, stand_in)
    type(stand_in).program = property(lambda _: setup.program)
    return stand_in


def _one_call(run: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Makes a call of the user's, which looks at each weight once, and is whole or absent."""
    given = (*args, *kwargs.values())

    def looking() -> object:
        _WEIGHTS.set(_WEIGHTS.get({}))  # in a context that ends with the call
        return run(*args, **kwargs)

    cache = next((x for x in given if isinstance(x, CardCache)), None)
    return outside_tracers(partial(atomically, looking, cache))
