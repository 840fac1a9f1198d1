"""A checkpoint and a prompt, for `ktir generate`."""

from collections.abc import Callable
from typing import Any, TypeVar

from ktir.errors import Error
from ktir.frontend.sources import dtype_named
from ktir.integrations.hugging_face.loading import load_config, load_model, loading

_Scores = TypeVar("_Scores")


class Prompted:
    def __init__(self, name: str, prompt: str, dtype: str, raw: bool) -> None:
        self.model = load_model(name, load_config(name), dtype_named(dtype), meta=False)
        if self.model.main_input_name != "input_ids":
            raise Error(f"{name} takes {self.model.main_input_name}, not text")
        with loading(name) as self._transformers:
            self._tokenizer = tokenizer = self._transformers.AutoTokenizer.from_pretrained(name)
            if tokenizer.chat_template and not raw:
                chat = [{"role": "user", "content": prompt}]
                options = {"add_generation_prompt": True, "return_tensors": "pt"}
                self._ids = tokenizer.apply_chat_template(chat, **options)["input_ids"]
            else:
                self._ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        if not (length := self._ids.shape[1]):
            raise Error("the prompt has no tokens")
        self.length: int = length

    def complete(
        self,
        generator: Any,
        count: int,
        on_text: Callable[[str], object],
        on_token: Callable[[], object],
    ) -> str:
        """Greedily. `on_text` gets each word as soon as it is whole."""
        pieces: list[str] = []

        def show(text: str, stream_end: bool = False) -> None:
            pieces.append(text)
            on_text(text)

        def note(ids: object, scores: _Scores) -> _Scores:
            on_token()
            return scores

        streamer = self._transformers.TextStreamer(
            self._tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        streamer.on_finalized_text = show
        generator.generate(
            self._ids,
            attention_mask=self._ids.new_ones(self._ids.shape),
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            streamer=streamer,
            logits_processor=[note],
        )
        return "".join(pieces)
