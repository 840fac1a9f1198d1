"""vLLM's sampler for CPUs, with its two compiled kernels written in PyTorch."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import LogprobsLists
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.cpu.logits_processors import LogitsContext, LogitsProcessor
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

from ktir.integrations.vllm.sequences import departed

_HOST = torch.device("cpu")


class _Biases(LogitsProcessor):
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`."""

    def __init__(self, requests: CPURequestState) -> None:
        self._requests, self._params = requests, dict[int, SamplingParams]()

    def add_request(self, req_idx: int, params: SamplingParams) -> bool:
        self._params[req_idx] = params
        return bool(params.allowed_token_ids or params.logit_bias or params.min_tokens)

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        made, ids = (
            self._requests.total_len - self._requests.prompt_len,
            torch.arange(len(logits.T)),
        )
        for row, place in zip(logits, ctx.idx_mapping_np, strict=True):
            params = self._params[place]
            if params.allowed_token_ids:
                row[~torch.isin(ids, torch.tensor(params.allowed_token_ids))] = -torch.inf
            for token, bias in (params.logit_bias or {}).items():
                row[token] += bias
            if made[place] < params.min_tokens:
                stops = torch.isin(ids, torch.tensor([*params.all_stop_token_ids]))
                if row[~stops].isfinite().any():  # A finished grammar leaves nothing but to stop.
                    row[stops] = -torch.inf
        return logits


class Sampler(CPUSampler):
    def __init__(self, config: VllmConfig) -> None:
        model, limits = config.model_config, config.scheduler_config
        most, words = limits.max_num_seqs, model.get_vocab_size()
        tokens = model.max_model_len, limits.max_num_batched_tokens
        requests = CPURequestState(most, *tokens, words, _HOST)
        modes = {
            "logprobs_mode": model.logprobs_mode,
            "enable_trace_replay": model.enable_trace_replay,
        }
        super().__init__(config, most, words, _HOST, requests, **modes)
        self.logits_processors[0] = _Biases(requests)
        self._grammar = CPUStructuredOutputsWorker(most, words, _HOST, mask_stride=1)
        np.random.seed(model.seed)  # from which vLLM draws a seed for each request that has none

    def follow(self, step: SchedulerOutput) -> None:
        requests = self.req_states
        for name in departed(step):
            requests.remove_request(name)
        for new in step.scheduled_new_reqs:
            params, done = new.sampling_params, new.num_computed_tokens
            tokens = new.prefill_token_ids
            if words := params.bad_words_token_ids:  # A tokeniser may have more than the model.
                params._bad_words_token_ids = [x for x in words if x[-1] < requests.vocab_size]
            most = min(params.max_tokens, requests.max_model_len)
            requests.add_request(new.req_id, new.prompt_len, tokens, done, most)
            self.add_request(requests.req_id_to_index[new.req_id], params)

    def draw(
        self, logits: Mapping[str, Tensor], grammar: GrammarOutput | None
    ) -> tuple[list[int], LogprobsLists | None]:
        """Takes the logits after the last token of each request, by its name."""
        batch, scores = self._batch([*logits]), torch.stack([*logits.values()]).float()
        if grammar is not None:
            names = grammar.structured_output_request_ids
            rows = [row for row, name in enumerate(names) if name in logits]
            masks = grammar.grammar_bitmask[rows]
            self._grammar.apply_grammar_bitmask(scores, batch, [names[n] for n in rows], masks)
        drawn = self(scores, batch)
        tokens, places = drawn.sampled_token_ids[:, 0], batch.idx_mapping
        self.req_states.all_token_ids[places, batch.seq_lens] = tokens.int()
        self.req_states.total_len[places] += 1
        return tokens.tolist(), drawn.logprobs_tensors and drawn.logprobs_tensors.tolists()

    def _batch(self, names: list[str]) -> SimpleNamespace:
        """Gives the fields of vLLM's `InputBatch` that it samples with, for one row a request."""
        requests, edges = self.req_states, torch.arange(len(names) + 1, dtype=torch.int32)
        places = torch.tensor([requests.req_id_to_index[name] for name in names], dtype=torch.int32)
        lengths = requests.total_len[places]
        return SimpleNamespace(
            req_ids=names,
            num_reqs=len(names),
            idx_mapping=places,
            idx_mapping_np=places.numpy(),
            expanded_idx_mapping=places,
            expanded_local_pos=torch.zeros_like(places),
            cu_num_logits=edges,
            cu_num_logits_np=edges.numpy(),
            logits_indices=edges[:-1].long(),
            positions=lengths.long() - 1,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            input_ids=requests.all_token_ids[places, lengths - 1],
        )

    def _sample_random(
        self,
        logits: Tensor,
        expanded_places: Tensor,
        places: np.ndarray,
        positions: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        """The largest logit after adding Gumbel noise is a fair draw from their softmax.

        The noise depends on the seed and the position alone, so neither a request's neighbours nor
        a preemption change what a seed gives.
        """
        logits, states = apply_top_k_top_p(logits, top_k, top_p), self.sampling_states
        noise = np.zeros(logits.shape)
        for row, place, position in zip(noise, places, positions.tolist(), strict=True):
            if states.temperature_np[place]:
                seed = int(states.seeds_np[place]) % 2**64
                row[:] = np.random.default_rng([position, seed]).gumbel(size=len(row))
        return (logits + torch.from_numpy(noise)).argmax(1), logits
