"""sentence-transformers and pipelines run on the card when one line is added."""

import pytest
import torch
import transformers

import ktir
from helpers import text_tasks
from helpers.oracle import error

KINDS = {
    text_tasks.embed: (transformers.BertModel, 1),
    text_tasks.rerank: (transformers.BertForSequenceClassification, 1),
    text_tasks.classify: (transformers.BertForSequenceClassification, 2),
    text_tasks.find_entities: (transformers.BertForTokenClassification, 3),
}


def save_tiny(kind, labels, folder):
    words = {word.lower().strip(".,") for word in text_tasks.WORDS}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    vocab = {token: n for n, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=4096, num_hidden_layers=1, num_labels=labels, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("task", KINDS, ids=lambda task: task.__name__)
def test_one_line_is_enough(task, tmp_path):
    torch.compiler.reset()
    model, run = task(save_tiny(*KINDS[task], tmp_path), batch=8)
    expected = run(texts := text_tasks.texts())
    model.compile(backend="ktir")
    with ktir.profile() as profile, text_tasks.resident_uploads() as uploads:
        assert error(run(texts), expected) < 1e-4
    assert profile.to_dict()["calls"] == 25 and profile.to_dict()["compilations"] <= 4
    assert 0.9 < sum(uploads) / sum(each.numel() for each in model.parameters()) < 1.1
    assert not any(program.report().totals()["host_ops"] for program in profile.programs)
