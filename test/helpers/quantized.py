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


def split(x):
    return F.pad(x, (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))


def searched(weight):
    """A weight's groups of 128 inputs in 4 bits, and the best of nine scales for each."""
    groups = split(weight)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    peaks[peaks.abs() < 2**-20] = 2**-20
    best, least = peaks, torch.tensor(torch.inf)
    for top in torch.linspace(7, 9, 9):
        scales = peaks / -top
        misses = (groups / scales).round().clamp(-8, 7) * scales - groups
        loss = (misses**2 * groups.abs()).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return (groups / best).round().clamp(-8, 7), best


def in_groups(weight):
    """A weight as `"int4"` rounds it, in float32."""
    return torch.mul(*searched(weight)).flatten(1)[:, : weight.shape[1]]


class QuantisedLinear(nn.Module):
    """With `rounded=dl16`, each step on an activation is rounded as the device rounds it."""

    def __init__(self, linear, scheme, rounded=lambda x: x):
        super().__init__()
        self.scheme, self.rounded, self.bias = scheme, rounded, linear.bias
        weight = linear.weight.detach().float()
        self.weight, self.scales = (
            searched(weight) if scheme == "int4" else quantise(weight, scheme)
        )

    def forward(self, x):
        y = self._in_halves(x.float()) if self.scheme == "int4" else self._whole(x.float())
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _whole(self, x):
        rounded = self.rounded
        rows, scales = quantise(x, self.scheme, rounded)
        return rounded(rounded(F.linear(rows, self.weight)) * scales) * rounded(self.scales.T[0])

    def _in_halves(self, x):
        rounded = self.rounded
        steps = rounded(rounded(x.abs().amax(-1, keepdim=True)).clamp_min(2**-20) / (119 / 16))
        scaled = rounded(x / steps)
        high = rounded(scaled + 17 / 32).floor()
        low = (rounded(scaled - high) * 16).round().clamp(-8, 7)
        sums = torch.einsum("...gk,ngk->...ng", split(torch.stack([high, low])), self.weight)
        high, low = rounded(rounded(rounded(sums) * rounded(self.scales[..., 0])).sum(-1))
        return rounded(high + low / 16) * steps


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
