"""The products of a mixture of experts, in whichever form is estimated to be fastest."""

from collections.abc import Callable
from functools import partial
from math import prod

from ktir.dialect.aten import Call
from ktir.layout import round_up
from ktir.machine.formats import F16
from ktir.passes.torch_to_ktir.bounds import EXACT
from ktir.passes.torch_to_ktir.dims import Routed
from ktir.passes.torch_to_ktir.experts import forms
from ktir.passes.torch_to_ktir.experts.blocks import in_blocks
from ktir.passes.torch_to_ktir.experts.estimates import Estimates
from ktir.passes.torch_to_ktir.experts.network import Network, Product, network_of
from ktir.passes.torch_to_ktir.indices import checked
from ktir.passes.torch_to_ktir.table import Place, rule
from ktir.passes.torch_to_ktir.tensor import Tensor


def _macs(call: Call) -> int:
    _, weights, _, index, _ = call.args
    return int(prod(index.shape) * prod(weights.shape[1:]))


@rule("ktir::expert_product", dims=Routed(), place=Place.DEVICE, macs=_macs)
def expert_product(
    x: Tensor, weights: Tensor, bias: Tensor | None, index: Tensor, shares: Tensor | None
) -> Tensor:
    product = Product(x, weights, bias, index)
    form = fastest_form(network_of(product), checked(index, weights.shape[0]), shares)
    if shares:
        return form()
    result = form().to(x.dtype).dense()
    x.builder.expert_products[result.view.buffer] = product
    return result


def fastest_form(network: Network, index: Tensor, shares: Tensor | None) -> Callable[[], Tensor]:
    """Returns a function that records the form which is estimated to be fastest."""
    (tokens, chosen), arguments = index.shape, (network, index, shares)
    times = Estimates(network, tokens, chosen)
    found = [(times.gathered(), partial(forms.gathered, *arguments))]
    if shares and network.x.shape[1] == 1:
        found.append((times.wide(), partial(forms.wide, network, index, shares)))
    for size in range(F16.lanes, round_up(tokens, F16.lanes) + 1, F16.lanes):
        if network.last.experts * size + tokens * chosen <= EXACT:
            found.append((times.in_blocks(size), partial(in_blocks, *arguments, size)))
    return min(found, key=lambda each: each[0])[1]
