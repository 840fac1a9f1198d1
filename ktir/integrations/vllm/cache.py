"""The paged cache as vLLM's scheduler sees it: groups of layers that draw pages from one stock.

The plugin forms the groups itself, and describes each to vLLM as one layer. Every page then has the
size that it really takes, so vLLM's figures for memory are true.
"""

from collections.abc import Callable

import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, MambaSpec

from ktir.integrations.hugging_face.lending import simulated_bytes
from ktir.integrations.hugging_face.paged_model import Footprint, PagedModel
from ktir.integrations.hugging_face.pages import Group


class GroupsAsGiven(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        return [KVCacheGroup.from_layers({name: each}) for name, each in layer_configs.items()]


def even_groups(paged: PagedModel, page: int) -> list[Group]:
    """Divides the layers so that a page is of about as much use to each group.

    A page has room for the largest group, whichever takes it. So 5 full layers and 25 sliding ones
    make six groups of 5. A page also has room for both rows and states, and a state is large, so a
    recurrent group has only as many layers as take the bytes of the rows.
    """
    attending = [kind for kind in paged.groups if not kind.recurs]
    fewest = min(attending or paged.groups, key=lambda kind: len(kind.layers))
    rows = page * sum(paged.layer_bytes(n, fewest.recurs) for n in fewest.layers)
    groups = []
    for kind in paged.groups:
        size = len(fewest.layers)
        if kind.recurs:
            size = max(rows // paged.layer_bytes(kind.layers[0], recurs=True), 1)
        count = -(-len(kind.layers) // size)
        groups += [kind._replace(layers=kind.layers[n::count]) for n in range(count)]
    return groups


def describe(group: Group, page_bytes: int, config: VllmConfig) -> KVCacheLayerConfig:
    cache = config.cache_config
    if group.recurs:
        # To share prefixes, vLLM moves the state to a new page at each page's worth of tokens.
        shares = cache.enable_prefix_caching
        tokens = cache.block_size if shares else config.model_config.max_model_len
        state = MambaSpec(block_size=tokens, shapes=((page_bytes,),), dtypes=(torch.uint8,))
        return MambaManager.layer_config(state, enable_prefix_caching=shares)
    rows = AttentionSpec(
        block_size=cache.block_size,
        num_kv_heads=1,
        head_size=1,
        dtype=torch.uint8,
        page_size_padded=page_bytes,
    )
    if group.window is None:
        return FullAttentionManager.layer_config(rows)
    return SlidingWindowManager.layer_config(rows, sliding_window=group.window)


def pool_bytes(
    paged: PagedModel,
    groups: list[KVCacheLayerConfig],
    config: VllmConfig,
    footprint: Callable[[], Footprint],
) -> int:
    """Gives room for a full batch at the full length, or else all that there is room for."""
    if asked := config.cache_config.kv_cache_memory_bytes:
        return int(asked)
    each = sum(group.max_memory_usage_bytes(config) for group in groups)
    wanted = groups[0].spec.page_size_bytes + each * config.scheduler_config.max_num_seqs
    share = config.cache_config.resolved_gpu_memory_utilization
    weight_bytes, growth = footprint()
    limits = [(paged.memory_bytes * share - weight_bytes) / growth]
    if paged.model.device.type != "meta":
        limits.append(simulated_bytes() * share - sum(x.nbytes for x in paged.model.parameters()))
    # One sequence is tried even if it seems not to fit, since the plan knows better and says why.
    return int(max(min(wanted, *limits), groups[0].spec.page_size_bytes + each))
