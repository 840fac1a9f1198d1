"""Four ways in which people run an encoder, each as a model and a function from texts to scores."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers

from helpers.models import TEXT
from ktir.sim.device import Card, Resident

WORDS = [*TEXT.split(), "Maria", "Lopez", "London", "IBM"]


def texts(count=200):
    """Most are a sentence or two, and some are a paragraph of up to 180 words."""
    draw = random.Random(0)
    lengths = [min(2 + int(draw.lognormvariate(3, 1)), 180) for _ in range(count)]
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


@contextmanager
def resident_uploads():
    """Gives a list of the numbers of elements in the uploads that stay on the card."""
    sizes, upload = [], Card.upload

    def counted(card, array, buffer, *rest):
        sizes.extend([array.size] * isinstance(buffer, Resident))
        upload(card, array, buffer, *rest)

    with patch.object(Card, "upload", counted):
        yield sizes


def embed(name, batch):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name)
    return model, lambda texts: model.encode(texts, batch_size=batch, convert_to_tensor=True)


def rerank(name, batch):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name)

    def scores(texts):
        pairs = [("Who is in London?", text) for text in texts]
        return model.predict(pairs, batch_size=batch, convert_to_tensor=True)

    return model, scores


def classify(name, batch):
    pipeline = transformers.pipeline("text-classification", name, batch_size=batch)
    return pipeline.model, lambda texts: _scores(pipeline(texts), "label", pipeline.model)


def find_entities(name, batch):
    pipeline = transformers.pipeline("ner", name, batch_size=batch, ignore_labels=[])

    def scores(texts):
        tokens = [token for text in pipeline(texts) for token in text]
        return _scores(tokens, "entity", pipeline.model)

    return pipeline.model, scores


def _scores(found, key, model):
    labels = [model.config.label2id[each[key]] for each in found]
    return torch.tensor(labels), torch.tensor([float(each["score"]) for each in found])


CHECKPOINTS = {
    embed: "sentence-transformers/all-MiniLM-L6-v2",
    rerank: "cross-encoder/ms-marco-MiniLM-L6-v2",
    classify: "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    find_entities: "dslim/bert-base-NER",
}
