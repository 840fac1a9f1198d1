"""The worker that generates: it runs each step on the simulated cards, and then samples."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import nn
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ktir.integrations.hugging_face.paged_model import PagedModel
from ktir.integrations.vllm.checkpoint import load_checkpoint
from ktir.integrations.vllm.sampling import Sampler
from ktir.integrations.vllm.support import options_of
from ktir.integrations.vllm.worker import PagedWorker


class GeneratingWorker(PagedWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config, limits = self.vllm_config, self.scheduler_config
        length = self.model_config.max_model_len
        model = load_checkpoint(config)
        self.paged = PagedModel(model, length, limits.max_num_seqs, options_of(config))
        self.paged.prove()
        self._sampler = Sampler(config)

    def get_model(self) -> nn.Module:
        return self.paged.model

    def buckets(self) -> Mapping[str, Callable[[], object]]:
        shapes = self.paged.batching.shapes(self.scheduler_config.max_num_batched_tokens)
        text = "{} x {} tokens, in a context of {}"
        return {text.format(*shape): partial(self.paged.variant, shape) for shape in shapes}

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        """Gives None after a step, which has vLLM call `sample_tokens` with a grammar's masks."""
        self._sampler.follow(scheduler_output)
        if not (work := self.sequences.advance(scheduler_output)):
            return ModelRunnerOutput([])
        self._logits = dict(zip(work, self.paged.run([*work.values()]), strict=True))
        return None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        ready = {name: x for name, x in self._logits.items() if self.sequences.wants_token(name)}
        waiting = [name for name in self._logits if name not in ready]
        tokens, logprobs = self._sampler.draw(ready, grammar_output) if ready else ([], None)
        for name, token in zip(ready, tokens, strict=True):
            self.sequences.append(name, token)
        drawn = [[token] for token in tokens] + [[] for _ in waiting]
        return ModelRunnerOutput([*ready, *waiting], drawn, logprobs)
