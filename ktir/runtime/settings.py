"""Settling a module's target and options from the caller, the module and the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch_mlir import ir

from ktir.dialect.module import options_of, stage_of, store_settings, target_of
from ktir.errors import Error
from ktir.machine.options import MAX_CARDS, SPLIT_ROLES, Options
from ktir.runtime.cache import DEFAULT_BYTES, Folder, Store
from ktir.target import MAX_CORES, Target

Splits = Mapping[str, Mapping[str, int]]

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass(frozen=True)
class Settings:
    """What the caller chose. The rest comes from the module, or else from the environment."""

    target: Target | None = None
    cores: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    cache: Store | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.target, Target | None):
            raise Error(f"target must be a ktir.Target, but is {self.target!r}")
        self.target_for(None)
        self._options(None)

    def with_precision(self, precision: str | None) -> "Settings":
        """With PyTorch's precision for float32 products. Without one, the module's stands."""
        stated = {"float32_matmul_precision": precision} if precision else {}
        return replace(self, options={**self.options, **stated})

    def apply(self, module: ir.Operation) -> None:
        """Store the settings, unless that would contradict what the module's passes did."""
        stage, attributes = stage_of(module), module.attributes
        target = target_of(module) if "ktir.target" in attributes else None
        options = options_of(module) if "ktir.options" in attributes else None
        if stage not in ("torch", "graph"):
            target, options = target_of(module), options_of(module)
        for old, new in ((target, self.target_for(target)), (options, self._options(options))):
            for name in (each.name for each in fields(new)):
                if old and _is_settled(name, stage) and getattr(old, name) != getattr(new, name):
                    raise Error(
                        f"this module reached stage {stage} with {name}={getattr(old, name)!r}; "
                        "to change that, start from an earlier stage"
                    )
            store_settings(module, new)

    def target_for(self, stated: Target | None) -> Target:
        target = self.target or stated
        if self.cores is not None:
            return replace(target or Target(), cores=self.cores)
        return target or Target(cores=_default_cores())

    def _options(self, stated: Options | None) -> Options:
        if stated is None and "lx_planning" not in self.options:
            stated = Options(lx_planning=_default_lx_planning())
        return replace(stated or Options(), **self.options)


def settings_for(
    model: Any, target: Any = None, cores: Any = None, cache_dir: Any = None, **given: Any
) -> Settings:
    """From the keyword arguments of `ktir.compile`, in which None stands for the default."""
    options = {name: value for name, value in given.items() if value is not None}
    if "splits" in options:
        options["splits"] = parse_splits(options["splits"])
    if isinstance(patterns := options.get("quantize_exclude"), str | list):
        options["quantize_exclude"] = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    if "tp_plan" in options or (
        options.get("cards") in range(2, MAX_CARDS + 1) and callable(model)
    ):
        from ktir.frontend.sharding import plan_for

        options["tp_plan"] = plan_for(model, options.get("tp_plan"))
    if (replicas := options.pop("replicas", 1)) != 1 or type(replicas) is not int:
        cards = Options(cards=options.get("cards", 1)).cards
        if type(replicas) is not int or not 1 <= cards * replicas <= MAX_CARDS:
            most = MAX_CARDS // cards
            raise Error(f"replicas must be a number from 1 to {most} here, but is {replicas!r}")
        options |= {"cards": cards * replicas, "replicas": replicas}
    return Settings(target, cores, options, cache_store(cache_dir))


def _is_settled(name: str, stage: str) -> bool:
    if name in ("strict", "calibration", "launch_gap_ns") or stage == "torch":
        return False
    lowered = ("numerics", "fast_math", "quantize", "quantize_exclude", "cards", "tp_plan")
    return stage != "graph" or name in (*lowered, "replicas", "float32_matmul_precision")


def parse_splits(splits: Splits) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """`{"*.q_proj": {"m": 4, "n": 8}}` in the form that `Options` keeps."""
    example = '{"*.q_proj": {"m": 4, "n": 8}}'
    if not isinstance(splits, Mapping) or not all(
        isinstance(pattern, str) and isinstance(split, Mapping) and set(split) <= set(SPLIT_ROLES)
        for pattern, split in splits.items()
    ):
        raise Error(f"splits must map patterns to factors of b, m, n and k, as in {example}")
    return tuple(
        (pattern, tuple(split.get(role, 1) for role in SPLIT_ROLES))
        for pattern, split in splits.items()
    )


def cache_store(given: object) -> Store | None:
    """An empty path turns the cache off, whatever the environment says."""
    if isinstance(given, Store):
        return given
    path = os.environ.get("KTIR_CACHE_DIR", "") if given is None else given
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise Error(f"cache_dir must be the path of a folder, but is {path!r}")
    if not path:
        return None
    limit = os.environ.get("KTIR_CACHE_BYTES", "").strip() or str(DEFAULT_BYTES)
    if not limit.isdecimal():
        raise Error(f"KTIR_CACHE_BYTES must be a number of bytes, but is {limit!r}")
    return Folder(Path(os.path.abspath(os.path.expanduser(os.fsdecode(path)))), int(limit))


def _default_cores() -> int:
    text = os.environ.get("SENCORES", "").strip() or str(MAX_CORES)
    if text not in map(str, range(1, MAX_CORES + 1)):
        raise Error(f"SENCORES must be a number from 1 to {MAX_CORES}, but is {text!r}")
    return int(text)


def _default_lx_planning() -> bool:
    text = os.environ.get("LX_PLANNING", "").strip() or "1"
    if text.lower() not in _SWITCH:
        raise Error(f"LX_PLANNING must be 0 or 1, but is {text!r}")
    return _SWITCH[text.lower()]
