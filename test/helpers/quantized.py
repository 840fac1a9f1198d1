"""What `quantize=` means, in plain PyTorch, and ways to measure a quantised model."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from ktir.integrations.hugging_face import perplexity as scoring

FLOAT8 = torch.float8_e4m3fn
TOPS = {"int8": 127, "fp8": 448, "int4": 119}
"""What each scheme scales the peak of a token to."""

SENTENCES = (
    "The river had been rising for three days.",
    "How do I reset the password on my router?",
    "Quarterly revenue fell short of what analysts had expected, and the shares dropped.",
    "A dog is chasing a red ball across the park.",
    "Mitochondria turn nutrients into energy that a cell can use.",
    "Stir in the flour, then bake for twenty minutes.",
    "She plays the cello in a small orchestra.",
    "Thanks!",
)
"""Seven sentences, and then one word."""


def dl16(x):
    """Round float32 to the card's 9 fraction bits, with ties away from zero."""
    return ((x.float().contiguous().view(torch.int32) + (1 << 13)) & -(1 << 14)).view(torch.float32)


def quantise(x, scheme, rounded=lambda x: x):
    """Rows of `x` as narrow values in float32, and the scale of each row."""
    scales = rounded(rounded(x.abs().amax(-1, keepdim=True)).clamp_min(2**-20) / TOPS[scheme])
    scaled = rounded(x / scales)
    return scaled.to(FLOAT8).float() if scheme == "fp8" else scaled.round(), scales


def in_groups(weight):
    """A weight rounded to 4 bits with the best of nine scales for each 128 inputs, in float32."""
    groups = F.pad(weight, (0, -weight.shape[1] % 128)).unflatten(1, (-1, 128))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    peaks[peaks.abs() < 2**-20] = 2**-20
    best, least = groups, torch.tensor(torch.inf)
    for top in torch.linspace(7, 9, 9):
        scales = peaks / -top
        rounded = (groups / scales).round().clamp(-8, 7) * scales
        loss = ((rounded - groups) ** 2 * groups.abs()).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, rounded, best), torch.minimum(loss, least)
    return best.flatten(1)[:, : weight.shape[1]]


def in_halves(x, rounded=lambda x: x):
    """Rows of `x` as `high + low / 16`, for numbers of 4 bits, and the scale of each row."""
    scales = rounded(rounded(x.abs().amax(-1, keepdim=True)).clamp_min(2**-20) / (119 / 16))
    scaled = rounded(x / scales)
    high = rounded(scaled + 17 / 32).floor()
    return high + (rounded(scaled - high) * 16).round().clamp(-8, 7) / 16, scales


class QuantisedLinear(nn.Module):
    """With `rounded=dl16`, each step on an activation is rounded as the device rounds it."""

    def __init__(self, linear, scheme, rounded=lambda x: x):
        super().__init__()
        self.scheme, self.rounded, self.bias = scheme, rounded, linear.bias
        weight = linear.weight.detach().float()
        grouped = scheme == "int4" and (in_groups(weight), torch.ones(1, 1))
        self.weight, self.scales = grouped or quantise(weight, scheme)

    def forward(self, x):
        rounded = self.rounded
        halves = self.scheme == "int4" and in_halves(x.float(), rounded)
        rows, scales = halves or quantise(x.float(), self.scheme, rounded)
        y = rounded(rounded(F.linear(rows, self.weight)) * scales) * rounded(self.scales.T[0])
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def quantised(model, scheme, exclude=(), **how):
    """A copy of the model with its linear layers replaced."""
    model = copy.deepcopy(nn.Sequential(model))
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and path.removeprefix("0.") not in exclude:
            own = "int8" if (scheme, path) == ("int4", "0.lm_head") else scheme
            model.set_submodule(path, QuantisedLinear(module, own, **how))
    return model[0]


def distance(ours, reference):
    """The norm of the difference, relative to the reference's."""
    return float((ours.float() - reference.float()).norm() / reference.float().norm())


def sentence_inputs():
    from transformers import AutoTokenizer

    from helpers.models import CHECKPOINTS

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS["minilm"])
    return dict(tokenizer(list(SENTENCES), padding=True, return_tensors="pt"))


def embeddings(model, inputs):
    """The mean of each sentence's token vectors, as sentence-transformers pools them."""
    mask = inputs["attention_mask"].unsqueeze(-1)
    return (model(**inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1)


def perplexity(logits, ids):
    return scoring.perplexity(lambda _: logits[:, :-1], ids[0], ids.shape[1])
