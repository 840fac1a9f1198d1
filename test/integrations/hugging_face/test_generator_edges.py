"""Calls of a generator that padded steps, or a cache on the card, could get wrong."""

import pytest
import torch
import transformers as hf
from torch import nn, randn

import ktir
from helpers.edges import agree, interrupt_restore

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SIZES |= {"vocab_size": 100, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None}


def llama(kind=hf.LlamaForCausalLM, **changes):
    return kind(hf.LlamaConfig(**SIZES | changes)).eval()


def ids(count, batch=1):
    return torch.randint(3, 90, (batch, count), generator=torch.Generator().manual_seed(count))


def logits_of(model, prompt, **given):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt, do_sample=False, **options, **given).logits)


def both(model, run):
    agree(run(ktir.compile_generator(model, max_length=128)), run(model))


def test_an_interrupted_proof_leaves_the_model_its_weights():
    model = llama()
    generator, own = ktir.compile_generator(model, max_length=128), list(model.parameters())
    generator(ids(5))
    interrupt_restore(lambda: generator(ids(6)), 2)
    kinds = {type(each).__name__ for each in model.parameters()}
    assert all(a is b for a, b in zip(own, model.parameters(), strict=False)), (
        f"the weights are {kinds}"
    )


@pytest.mark.slow
def test_a_tensor_that_changes_during_generate_is_seen():
    with torch.inference_mode():
        model, vector = llama(), torch.zeros(64)
        model.model.norm.register_forward_hook(lambda _, __, h: h + vector)

        def steer(_, scores):
            vector.add_(1)
            return scores

        both(model, lambda m: (vector.zero_(), logits_of(m, ids(5), logits_processor=[steer]))[1])


@pytest.mark.slow
def test_a_program_in_a_logits_processor_sees_every_write():
    layer = nn.Linear(100, 100)
    program = ktir.compile(layer)

    def process(_, scores):
        layer.bias.data[5] += 10
        agree(program(scores), layer(scores))
        return scores

    logits_of(ktir.compile_generator(llama(), max_length=128), ids(5), logits_processor=[process])


@pytest.mark.slow
def test_a_hook_that_reads_the_length_is_judged_at_each_position():
    model, vector = llama(attn_implementation="eager"), randn(64) * 3

    def steer(_, args, kwargs, out):
        return (out[0] + vector, *out[1:]) if kwargs["attention_mask"].shape[-1] > 16 else out

    model.model.layers[0].self_attn.register_forward_hook(steer, with_kwargs=True)
    both(model, lambda m: (logits_of(m, ids(20)), logits_of(m, ids(5)))[1])


def test_a_model_may_have_default_positions_of_its_own():
    class Interpolated(hf.LlamaForCausalLM):
        def forward(self, input_ids=None, position_ids=None, **rest):
            if position_ids is None:
                position_ids = torch.arange(input_ids.shape[1])[None] / 4
            return super().forward(input_ids=input_ids, position_ids=position_ids, **rest)

    both(llama(Interpolated), lambda m: m(ids(9)).logits)


def test_logits_to_keep_reaches_the_model():
    model = llama()
    model.lm_head.register_forward_hook(lambda _, __, y: y - y.mean(1, keepdim=True))
    both(model, lambda m: m(ids(9), logits_to_keep=3).logits)


def test_noise_is_drawn_once_for_a_call():
    model = llama()
    model.model.norm.register_forward_hook(lambda _, __, h: h + randn(64))
    both(model, lambda m: (torch.manual_seed(3), m(ids(70)).logits)[1])


def test_large_negative_logits_are_told_apart():
    def penalise(_, __, y):
        return y + torch.where(torch.arange(y.shape[1]) == y.shape[1] - 1, -1e5, -1e9)[:, None]

    (model := llama()).lm_head.register_forward_hook(penalise)
    both(model, lambda m: m(ids(5)).logits[:, -1])


@pytest.mark.slow
def test_reorder_cache_copies_the_order():
    def run(m):
        cache, order = m(ids(9, 2)).cache, torch.tensor([1, 0])
        cache.reorder_cache(order)
        order.zero_()
        return m(ids(1, 2), cache=cache).logits

    both(llama(), run)


@pytest.mark.slow
def test_values_taken_before_a_crop_can_be_written():
    def run(m):
        cache = m(ids(9)).cache
        values = cache.layers[0].values
        cache.crop(-2)
        values.zero_()
        return m(ids(1), cache=cache).logits

    both(llama(), run)


@pytest.mark.slow
def test_several_tokens_read_the_cross_cache():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sides.items()}
    config = hf.BartConfig(d_model=64, vocab_size=100, init_std=0.2, **sizes)

    def run(m):
        cache = m(ids(7), decoder_input_ids=ids(3), use_cache=True).cache
        return m(ids(7) + 1, decoder_input_ids=ids(2), cache=cache).logits

    both(hf.BartForConditionalGeneration(config).eval(), run)


@pytest.mark.slow
def test_backward_through_a_cached_soft_prompt_is_refused():
    def run(m):
        torch.manual_seed(1)
        prompt = randn(1, 4, 64, requires_grad=True)
        cache = m(inputs_embeds=prompt, use_cache=True).cache
        (m(ids(3), cache=cache).logits.square().mean() + prompt.sum() / 1000).backward()
        return prompt.grad

    with pytest.raises(ktir.Error, match="gives no gradients"):
        both(llama().requires_grad_(False), run)


def test_positions_broadcast():
    both(llama(), lambda m: m(ids(9), position_ids=torch.tensor([[4]])).logits)


@pytest.mark.slow
def test_the_eager_model_refuses_a_cards_cache():
    model = llama()
    with pytest.raises(ktir.Error, match="cache on the card"):
        model(ids(1), cache=ktir.compile_generator(model, max_length=128)(ids(9)).cache)


@pytest.mark.slow
def test_a_generator_runs_under_torch_compile():
    with torch.no_grad():
        both(llama(), lambda m: torch.compile(m, backend="eager")(ids(5)).logits)


@pytest.mark.parametrize("sizes", [{"context": 10**13}, {"context": 64, "batch": 10**13}])
def test_sizing_allocates_nothing_for_a_huge_call(sizes):
    (row,) = ktir.size(hf.LlamaConfig(**SIZES), cards=1, **sizes).rows
    assert not row["fits"]
