"""How the dims of attention relate, and its multiply-adds."""

from math import prod

from ktir.dialect.aten import Call, Slot
from ktir.passes.torch_to_ktir.dims import Attention, AttentionGradient
from ktir.passes.torch_to_ktir.table import declare

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def _macs(query: Slot, key: Slot, value: Slot) -> int:
    return prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _forward_macs(call: Call) -> int:
    return _macs(*call.args[:3])


declare("scaled_dot_product_attention", _FLASH, dims=Attention(), macs=_forward_macs)
declare(
    f"{_FLASH}_backward", dims=AttentionGradient(), macs=lambda call: 2 * _macs(*call.args[1:4])
)
declare("_scaled_dot_product_attention_math", macs=_forward_macs)
