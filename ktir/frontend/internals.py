"""Every private name of PyTorch's that the front end uses. Check these first on an upgrade."""

from torch._C import DisableTorchFunction
from torch._C import _functorch as functorch
from torch._decomp import decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._export import config as export_config
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.distributed_c10d import _resolve_process_group as resolve_process_group
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._sympy import functions as size_functions

__all__ = [
    "DisableTorchFunction",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "TracingContext",
    "aot_autograd",
    "decomposition_table",
    "disable_current_modes",
    "export_config",
    "functorch",
    "inductor_config",
    "make_boxed_func",
    "pytree",
    "resolve_process_group",
    "size_functions",
]
