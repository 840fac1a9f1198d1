"""Generate text on the simulator, with Hugging Face's own pipeline.

python examples/generate.py "Why is the sky blue?"
"""

import sys

import torch
import transformers

import ktir

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(prompt: str = "Why is the sky blue?") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float16)
    generator = ktir.compile_generator(model, max_length=256, strict=True)
    chat = transformers.pipeline("text-generation", model=generator, tokenizer=tokenizer)
    with ktir.profile() as profile:
        (answer,) = chat([{"role": "user", "content": prompt}], max_new_tokens=32, do_sample=False)
    print(answer["generated_text"][-1]["content"])
    print(profile)


if __name__ == "__main__":
    main(*sys.argv[1:2])
