"""Score card transactions with three models that share one card, and say what the card can carry.

One model embeds the shop's description, a GRU reads the customer's last payments, and a forest of
decision trees judges the payment's own figures. Their weights and the transactions are random.
"""

import torch
from torch import Tensor, nn

import ktir

BATCH, WORDS, HISTORY, FEATURES, VOCABULARY = 64, 16, 24, 32, 8192


class Description(nn.Module):
    """This embeds a text as the mean of an encoder's outputs, and scores that embedding."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.words, self.score = nn.Embedding(VOCABULARY, width), nn.Linear(width, 1)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.score(self.encoder(self.words(words)).mean(1))[:, 0]


class History(nn.Module):
    """This scores the state in which a customer's last payments leave a GRU."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gru, self.score = nn.GRU(FEATURES, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, payments: Tensor) -> Tensor:
        return self.score(self.gru(payments)[1][0])[:, 0]


class Forest(nn.Module):
    """This holds full binary trees, in which the children of node n are 2n + 1 and 2n + 2.

    Every node makes its test at once. A leaf is reached if each test on the way to it came out its
    way, which one product with a table of the paths counts.
    """

    def __init__(self, trees: int = 100, depth: int = 6) -> None:
        super().__init__()
        nodes, self.depth = 2**depth - 1, depth
        self.feature = nn.Buffer(torch.randint(FEATURES, (trees, nodes)))
        self.threshold = nn.Buffer(torch.randn(trees, nodes))
        self.value = nn.Buffer(torch.randn(trees, nodes + 1) / trees**0.5)
        self.paths = nn.Buffer(torch.zeros(nodes, nodes + 1))
        for leaf in range(nodes + 1):
            node = nodes + leaf
            while node:
                node, is_right = divmod(node - 1, 2)
                self.paths[node, leaf] = 1 if is_right else -1

    def forward(self, figures: Tensor) -> Tensor:
        turns = (figures[:, self.feature] > self.threshold).to(figures.dtype) * 2 - 1
        return ((turns @ self.paths == self.depth) * self.value).sum((1, 2))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    members = {
        Description(): torch.randint(VOCABULARY, (BATCH, WORDS)),
        History(): torch.randn(BATCH, HISTORY, FEATURES).half(),
        Forest(): torch.randn(BATCH, FEATURES).half(),
    }
    card, scores, expected = ktir.Card(), [], []
    programs = [
        ktir.compile(m.half().eval(), x, card=card, strict=True) for m, x in members.items()
    ]
    for program, (model, x) in zip(programs, members.items(), strict=True):
        scores.append(program(x).float())
        expected.append(model.float()(x.float() if x.is_floating_point() else x))
        model.half()
    risk, reference = (torch.stack(each).sum(0).sigmoid() for each in (scores, expected))
    torch.testing.assert_close(risk, reference, rtol=0, atol=2e-3)

    print(report := card.report())
    print(f"That is {BATCH * report.calls_per_s:,.0f} transactions a second, modelled.")
    print(f"The scores differ from PyTorch's by at most {(risk - reference).abs().max():.0e}.")


if __name__ == "__main__":
    main()
