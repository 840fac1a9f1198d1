import torch
import transformers as hf

sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
model, ids = hf.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7]])
expected = model.generate(ids, max_new_tokens=3)
model.to("spyre")
assert model.lm_head.weight is model.model.embed_tokens.weight
assert torch.equal(model.generate(ids.to("spyre"), max_new_tokens=3).cpu(), expected)
