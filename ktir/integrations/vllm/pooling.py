"""The worker for embeddings, classes and reranking scores, which needs no cache.

The model takes one request at a time, padded to a bucket. vLLM's own pooler then finishes on the
host, as its sampler does for generation.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.model_executor.layers.pooler.seqwise import pooler_for_classify, pooler_for_embed
from vllm.transformers_utils.config import get_pooling_config, try_get_dense_modules
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from ktir.api import empty_program
from ktir.errors import Error, UnsupportedError
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.pages import SHORT_CHUNK
from ktir.integrations.vllm.checkpoint import load_checkpoint
from ktir.integrations.vllm.support import options_of
from ktir.integrations.vllm.worker import Worker
from ktir.sim.device import Writes


class PoolingWorker(Worker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config = self.model_config
        model = load_checkpoint(self.vllm_config, unused=("pooler.", "lm_head."))
        model.config.use_cache = False
        self._classifies = type(model).__name__.endswith("ForSequenceClassification")
        self._model: nn.Module = model if self._classifies else model.base_model
        if config.convert_type == "classify" and not self._classifies:
            raise UnsupportedError(f"{type(model).__name__} has no head to classify a sequence")
        with set_current_vllm_config(self.vllm_config):
            self._pooler = _classifier(config) if self._classifies else _embedder(config)
        config.max_model_len = min(config.max_model_len, _positions(model) or config.max_model_len)
        self._takes_types = getattr(model.config, "type_vocab_size", 0) > 1
        length = Dim("length", max=config.max_model_len)
        sizes = {name: {1: length} for name in self._arguments([0])}
        options = options_of(self.vllm_config)
        self._program, new_entry = empty_program(self._model, options, Writes.HOST)
        self._program.entries["main"] = new_entry(self._model, sizes)

    def get_model(self) -> nn.Module:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("classify",) if self._classifies else ("embed",)

    def get_kv_cache_layer_configs(self) -> dict[str, object]:
        return {}

    def initialize_from_config(self, config: object) -> None:
        """There is no cache to allocate."""

    def buckets(self) -> Mapping[str, Callable[[], object]]:
        most = self.model_config.max_model_len
        lengths = sorted({bucket_for(n + 1, SHORT_CHUNK, most) for n in range(most)})
        return {f"{length} tokens": partial(self._compile, length) for length in lengths}

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        """No prompt is cut into chunks, so each request is new, and is answered at once."""
        requests = scheduler_output.scheduled_new_reqs
        results = [self._answer(each) for each in requests]
        return ModelRunnerOutput([each.req_id for each in requests], pooler_output=results)

    @torch.no_grad()
    def _compile(self, length: int) -> None:
        self._program.select(self._program.entries["main"], (), self._arguments([0] * length))

    @torch.no_grad()
    def _answer(self, request: NewRequestData) -> Tensor:
        ids, params = request.prompt_token_ids, request.pooling_params
        second = (params.extra_kwargs or {}).get("compressed_token_type_ids", (0, 0))
        found = self._program(**self._arguments(ids, slice(*second)))[0]
        lengths = torch.tensor([len(ids)])
        batch = PoolingMetadata(lengths, None, None, [params], [PoolingStates()])
        batch.build_pooling_cursor(np.array([len(ids)]), lengths, self.device)
        result: Tensor = self._pooler(found.flatten(end_dim=-2), batch)[0]
        return result

    def _arguments(self, ids: list[int], second: slice = slice(0)) -> dict[str, object]:
        """`second` marks the tokens of a pair's second text, such as the document to rank."""
        tokens = torch.tensor([ids])
        types = torch.zeros_like(tokens)
        types[:, second] = 1
        return {"input_ids": tokens, **({"token_type_ids": types} if self._takes_types else {})}


def _classifier(config: ModelConfig) -> nn.Module:
    """The model pools by itself, so only the activation is left to do."""
    if config._pooler_config_sources["seq_pooling_type"] == "user":
        raise UnsupportedError("a classifier pools as it was trained to, so leave pooling_type out")
    pooler: nn.Module = pooler_for_classify(config.pooler_config, pooling=lambda x, batch: x)
    return pooler


def _embedder(config: ModelConfig) -> nn.Module:
    """Refuses a checkpoint whose own steps vLLM would leave out with no more than a warning."""
    stated = get_pooling_config(config.model, config.revision)
    if stated and config._pooler_config_sources["seq_pooling_type"] == "model_default":
        raise UnsupportedError("the checkpoint pools by neither the mean, CLS nor the last token")
    pooler = pooler_for_embed(config.pooler_config)
    wanted = try_get_dense_modules(config.model, revision=config.revision) or ()
    if sum(isinstance(x, nn.Linear) for x in pooler.modules()) != len(wanted):
        raise Error(f"cannot load the dense layers that {config.model} lists in modules.json")
    module: nn.Module = pooler
    return module


def _positions(model: nn.Module) -> int | None:
    """Gives how many tokens the model can number, if it counts from after a row for padding."""
    for name, table in model.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(table, nn.Embedding)
        if is_table and table.padding_idx is not None:
            return int(table.num_embeddings - table.padding_idx - 1)
    return None
