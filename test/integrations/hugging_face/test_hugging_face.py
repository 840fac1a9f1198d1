import pytest
import torch
import transformers

import ktir
from helpers import architectures, oracle
from helpers.oracle import error

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "initializer_range": 0.1}
IDS = torch.arange(4, 20).reshape(2, 8)
WHOLE = torch.ones_like(IDS)
PADDED = (IDS < 17).long()


def bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).half()


def causal_layers_under_a_bidirectional_mask():
    model = bert()
    model.encoder.layer[0].attention.self.is_causal = True
    return model


def bidirectional_layers_under_a_causal_mask():
    """PaliGemma's language model."""
    options = {"num_key_value_heads": 1, "head_dim": 64, "use_bidirectional_attention": True}
    config = transformers.GemmaConfig(**SIZES, **options, use_cache=False)
    return transformers.GemmaModel(config).half()


@pytest.mark.parametrize("masks", [(None,), (WHOLE, PADDED)])
@pytest.mark.parametrize(
    "build", [bidirectional_layers_under_a_causal_mask, causal_layers_under_a_bidirectional_mask]
)
def test_layers_that_contradict_their_mask_attend_as_they_do_eagerly(build, masks):
    torch.manual_seed(0)
    model = build().eval()
    program = ktir.compile(model, (IDS, masks[0]), strict=True)
    for mask in masks:
        assert oracle.error(program(IDS, mask), oracle.reference(model, IDS, mask)) < 1e-2
    assert not transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping


def test_a_tokenizers_output_is_sent_to_kwargs():
    encoded = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": WHOLE})
    for args in (encoded, (encoded,), dict(encoded)):
        with pytest.raises(ktir.Error, match="pass that as kwargs"):
            ktir.compile(bert().eval(), args)


def test_a_model_left_in_train_mode_is_told_so():
    with pytest.warns(ktir.HostOpWarning) as found:
        ktir.compile(bert(), IDS)
    assert all("model.eval()" in str(each.message) for each in found)
    with pytest.raises(ktir.UnsupportedError, match=r"model\.eval\(\)"):
        ktir.compile(bert(), IDS, strict=True)


@pytest.mark.slow
def test_a_layer_that_is_causal_only_without_a_mask():
    model = architectures.build("moonshine")
    inputs = architectures.inputs(model)
    program = ktir.compile(model, kwargs=inputs, strict=True)
    assert error(program(**inputs)[0], model(**inputs)[0]) <= 1e-2
