"""A `PeftModel` generates as it would in PyTorch, with whichever adapters are active."""

import copy

import peft
import pytest
import torch

import ktir
from helpers.decoders import assert_generates_as_pytorch, decoder, prompts
from helpers.oracle import error


def lora(task_type="CAUSAL_LM", **options):
    targets = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.LoraConfig(r=4, task_type=task_type, **targets | options)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = peft.get_peft_model(decoder("llama", num_hidden_layers=1), lora())
    model.add_adapter("other", lora(target_modules=["down_proj"]))
    return ktir.compile_generator(model.eval(), 64), model


@pytest.mark.slow
def test_adapters_are_switched_and_disabled_on_either_side(pair):
    (generator, model), inputs, seen = pair, prompts(9), []

    def check():
        assert_generates_as_pytorch(generator, model, inputs, count=2)
        seen.append(generator.generate(**inputs, **options).logits[0])

    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    model.set_adapter("default")
    check()
    model.set_adapter("other")
    check()
    generator.set_adapter("default")
    with generator.disable_adapter():
        check()
    with ktir.profile() as profile:
        check()
    assert profile.to_dict()["compilations"] == 0 and profile.programs == [generator.program]
    assert torch.equal(seen[0], seen[3])
    assert min(error(seen[a], seen[b]) for a, b in [(0, 1), (0, 2), (1, 2)]) > 0.1


@pytest.mark.slow
def test_each_sequence_has_an_adapter_of_its_own(pair):
    generator, model = pair
    names = ["other", "__base__", "default"]
    assert_generates_as_pytorch(generator, model, prompts(9, 4, 7), count=2, adapter_names=names)


@pytest.mark.slow
def test_a_forward_pass_and_a_merge():
    model = peft.get_peft_model(decoder("llama", num_hidden_layers=1), lora(None)).eval()
    generator, inputs = ktir.compile_generator(model, 64, strict=True), prompts(9)
    expected = copy.deepcopy(model).float()(**inputs).logits
    with ktir.profile() as profile:
        assert error(generator(**inputs).logits, expected) <= 1e-2
        assert error(generator.merge_and_unload()(**inputs).logits, expected) <= 1e-2
    assert profile.to_dict()["calls"] == 2


@pytest.mark.slow
def test_an_encoder_decoder():
    model = peft.get_peft_model(decoder("bart"), lora("SEQ_2_SEQ_LM")).eval()
    assert_generates_as_pytorch(ktir.compile_generator(model, 64), model, prompts(9), count=2)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_is_refused(kind):
    model = peft.get_peft_model(decoder("llama"), kind(num_virtual_tokens=4, task_type="CAUSAL_LM"))
    with pytest.raises(ktir.Error, match="as prompt learning does"):
        ktir.compile_generator(model, 64)
