"""Every private name of PyTorch's that the front end uses. Check these first on an upgrade."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import wrapt
from torch import _VF as builtin_functions
from torch import _safe_softmax as safe_softmax
from torch import _TorchCompileInductorWrapper as DefaultBackend
from torch._C import DisableTorchFunction
from torch._C import _construct_storage_from_data_pointer as storage_at
from torch._C import _functorch as functorch
from torch._C import _get_privateuse1_backend_name as backend_name
from torch._C import _should_allow_numbers_as_tensors as takes_numbers
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import _trace_wrapped_higher_order_op as mod_indexing
from torch._dynamo import config as dynamo_config
from torch._dynamo import trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import OptimizeContext, innermost_backend, skip_code
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._dynamo.source import ConstantSource, TensorProperty, TensorPropertySource
from torch._export import config as export_config
from torch._export.utils import _compiling_state_context as compiling_state
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.flex_attention import FlexAttentionHOP as FlexAttentionOperator
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler._cache import CacheArtifactManager
from torch.distributed.distributed_c10d import (  # type: ignore[attr-defined]
    _resolve_process_group as resolve_process_group,
)
from torch.fx._lazy_graph_module import _use_lazy_graph_module as lazy_graph_modules
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn.attention.flex_attention import _vmap_for_bhqkv as for_every_score
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils import backend_registration, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._sympy import functions as size_functions

__all__ = [
    "BatchNorm",
    "DefaultBackend",
    "DisableTorchFunction",
    "FakeTensor",
    "FakeTensorMode",
    "FlexAttentionOperator",
    "FunctionalTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TracingContext",
    "aot_autograd",
    "backend_name",
    "builtin_functions",
    "compiling_state",
    "decomposition_table",
    "detect_fake_mode",
    "disable_current_modes",
    "dynamo_config",
    "export_config",
    "for_every_score",
    "functorch",
    "functorch_config",
    "inductor_config",
    "lazy_graph_modules",
    "make_boxed_func",
    "mod_indexing",
    "pytree",
    "resolve_process_group",
    "safe_softmax",
    "size_functions",
    "storage_at",
    "takes_numbers",
]

GLOBAL_BACKWARD_HOOKS = every_module._global_backward_pre_hooks, every_module._global_backward_hooks
GLOBAL_OPTIMIZER_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks

MODULE_CALL = torch.nn.Module._call_impl.__code__
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

fused_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
precision_switch = torch._C._get_fp32_precision_getter
set_precision_switch: Callable[..., object] = torch._C._set_fp32_precision_setter
PRECISION_SETTERS: tuple[Callable[..., object], ...] = (
    torch._C._set_float32_matmul_precision,
    torch._C._set_cublas_allow_tf32,
    set_precision_switch,
)
create_empty_tensor = torch._C._acc.create_empty_tensor
DeviceGuard = torch._C._acc.DeviceGuard
DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
AutogradEngine = torch._C._ImperativeEngine
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass

_INCLUDED, _EXCLUDED = (
    torch._C.DispatchKeySet.from_raw_repr(0),
    torch._C.DispatchKeySet.from_raw_repr(0),
)
for _key in "BackendSelect", "ADInplaceOrView":
    _INCLUDED = _INCLUDED.add(getattr(torch._C.DispatchKey, _key))
for _key in "AutocastCPU", "AutocastPrivateUse1":
    _EXCLUDED = _EXCLUDED.add(getattr(torch._C.DispatchKey, _key))


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function` runs. Unlike `no_grad`, it turns forward gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def latest_autograd_number() -> int:
    """Gives the number of the node of the backward pass that autograd made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """Gives the number of the node that the backward pass is running, if there is one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def around_recomputation(again: Callable[..., object]) -> AbstractContextManager[object]:
    """Within it, a checkpoint calls `again(function, *args)` to run its function a second time."""
    usual = checkpoint._checkpoint_without_reentrant_generator

    def generator(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        return usual(partial(again, function), *args, **kwargs)

    return patch.object(checkpoint, usual.__name__, generator)


class SymbolicMode(FakeTensorMode):
    """Works out shapes with PyTorch's Python kernels, since some of those in C++ fix a size.

    The model itself runs without them, and so as the ops that it is made of in eager PyTorch.
    """

    def dispatch(self, *args: Any, **kwargs: Any) -> object:
        with enable_python_dispatcher():
            return super().dispatch(*args, **kwargs)


def free_size(facts: ShapeEnv, name: str, value: int) -> Any:
    """A symbolic size, which is `value` in the call that is traced."""
    source = ConstantSource(name)
    symbol = facts.create_symbol(value, source, DimDynamic.DYNAMIC)
    return facts.create_symintnode(symbol, hint=value, source=source)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage, even on the meta device, where it has no address."""
    return int(tensor.untyped_storage()._cdata)


def has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fresh_dispatch() -> AbstractContextManager[object]:
    """The dispatcher as a new thread finds it. Inside a kernel, it has autograd turned off."""
    return torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)


def cpu_kernel(op: OpOverload) -> Callable[..., object]:
    """Gives the op as the CPU does it, whatever devices its tensors name."""
    return partial(op._handle.redispatch_boxed, CPU_KEYS)


def hidden_from_dynamo(function: Callable[..., object]) -> Callable[..., object]:
    """Does what `torch.compiler.disable` does for a kernel, in a fraction of the time."""

    def hidden(*args: object, **kwargs: object) -> object:
        prior = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(prior)

    skip_code(hidden.__code__)
    return hidden


def after_setting_precision(notice: Callable[..., None]) -> AbstractContextManager[object]:
    """Within it, `notice` gets the arguments of each change to the precision of float32."""

    def noticed(setter: Callable[..., object], *args: object) -> None:
        setter(*args)
        notice(*args)

    setters: dict[str, Any] = {f.__name__: partial(noticed, f) for f in PRECISION_SETTERS}
    patched: AbstractContextManager[object] = patch.multiple(torch._C, **setters)
    return patched


def guard_storage_offsets(graph: torch.fx.Graph) -> None:
    """Have Dynamo compile a frame again for inputs that begin elsewhere in their storage."""
    for node in graph.find_nodes(op="placeholder"):
        value, source = node.meta.get("example_value"), getattr(node, "_dynamo_source", None)
        if source and isinstance(value, torch.Tensor) and isinstance(value.storage_offset(), int):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def source_names(graph: torch.fx.Graph) -> dict[int, str]:
    """Where Dynamo found each input of its graph, as in `L['self']._parameters['bias']`."""
    sources = (getattr(x, "_dynamo_source", None) for x in graph.find_nodes(op="placeholder"))
    return {position: source.name for position, source in enumerate(sources) if source}


def wrapped_numbers(graph: torch.fx.Graph) -> set[int]:
    """The inputs of Dynamo's graph that are numbers in the model, and that it passes as tensors."""
    facts = enumerate(x.meta.get("grapharg") for x in graph.find_nodes(op="placeholder"))
    return {n for n, each in facts if each and each.pass_arg_as_tensor and not each.is_tensor}


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def decomposition_of(op: OpOverload) -> Callable[..., object]:
    """Gives what takes a composite op apart, whatever `decomposed_by` says later."""
    return op.py_kernels.get(_COMPOSITE) or partial(op._op_dk, _COMPOSITE)


@contextmanager
def decomposed_by(op: OpOverload, function: Callable[..., object]) -> Iterator[None]:
    """Has PyTorch's tracers call a function for a composite op. Eager calls stay as they are."""
    keys = {_COMPOSITE, torch._C.DispatchKey.Autograd} & {_COMPOSITE, *op.py_kernels}
    try:
        with patch.dict(op.py_kernels, dict.fromkeys(keys, function)):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def around_calls(backend: str, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Has each call of what `torch.compile` gives for a back end run in a context.

    Dynamo asks a back end for one, but `torch.compile` shows it only a wrapper.
    """

    def context_for(wrapper: WrapBackendDebug) -> AbstractContextManager[object]:
        return context() if wrapper._compiler_name == backend else nullcontext()

    WrapBackendDebug.backend_ctx_ctor = context_for  # type: ignore[attr-defined]


def capture_library_modules(backend: Callable[..., object]) -> None:
    """Has `module.compile()` reach a back end even if the module is one of PyTorch's own.

    Dynamo starts only in a frame of the user's, and a call of an `nn.Sequential` has none.
    """

    def compile(own: Any, context: Any, args: tuple[Any], _: object) -> object:
        (function,) = args
        is_ours = getattr(innermost_backend(context.callback), "compiler_fn", None) is backend
        if not is_ours or getattr(function, "__code__", None) is not MODULE_CALL:
            return own(function)
        module = function.__self__

        def call(*args: object, **kwargs: object) -> object:
            return torch.nn.Module._call_impl(module, *args, **kwargs)

        call.__code__ = call.__code__.replace()  # Dynamo keeps only a few graphs for each code
        return own(call if trace_rules.check(module.forward) else function)

    wrapt.wrap_function_wrapper(OptimizeContext, "__call__", compile)


def compile_cache_folder() -> Path:
    return Path(cache_dir())


def record_cache_file(path: str, content: bytes) -> None:
    """Has `save_cache_artifacts` carry a file, which loading puts in `compile_cache_folder`."""
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact

    # `record_artifact` would take the content for JSON, but loading writes any bytes as they are.
    if (file := AutotuneCacheArtifact(path, content)) not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._new_cache_artifacts[file.type()].append(file)
        CacheArtifactManager._seen_artifacts.add(file)


def as_if_exporting() -> AbstractContextManager[object]:
    """Has code that asks whether it is being exported take the paths that it would take then."""
    return patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True)


def setup_backend(name: str, module: object, guard: DeviceGuard) -> None:
    """Registers a device that is written in Python."""
    unnamed = backend_registration._privateuse1_backend_name
    backend_registration._setup_privateuseone_for_python_backend(name, module, None, guard)
    # By this copy of the name, `torch.nn` would expect nested tensors and fused layers of it.
    backend_registration._privateuse1_backend_name = unnamed


def set_engine(engine: AutogradEngine) -> None:
    torch.autograd.Variable._execution_engine = engine


def replace_accelerator_functions(**functions: Callable[..., object]) -> None:
    """Replaces the bindings that `torch.accelerator` calls."""
    for name, function in functions.items():
        setattr(torch._C, f"_accelerator_{name}", function)


def replace_sharded_randomness(
    device_type: str, region: Callable[[int, torch.Generator | None], AbstractContextManager[None]]
) -> None:
    """Has a `DTensor`'s random ops run in `region`, which is told where the local shard starts."""

    def replace(module: Any) -> None:
        theirs = (cls := module.OffsetBasedRNGTracker)._distribute_region

        def either(tracker: Any, spec: Any, generator: torch.Generator | None = None) -> object:
            if spec.mesh.device_type != device_type:
                return theirs(tracker, spec, generator)
            return region(tracker._compute_rng_offsets(spec)[0], generator)

        cls._distribute_region = either

    wrapt.register_post_import_hook(replace, "torch.distributed.tensor._random")


def all_operators(namespace: str = "aten") -> Iterator[OpOverload]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(f"{namespace}::"):
            stem, _, overload = name.removeprefix(f"{namespace}::").partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), stem), overload or "default")


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or a level of forward-mode autograd, is open."""
    depth = functorch.get_dynamic_layer_stack_depth()
    return bool(depth) or torch.autograd.forward_ad._current_level >= 0


def stamp_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Gives a value that changes if the tensor is swapped, or is written where autograd sees it."""
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version
