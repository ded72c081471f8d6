"""Small models with the parts that are awkward to shard, in f64 so that errors stand out."""

import torch
import torch.nn.functional as F
from torch import nn


class Language(nn.Module):
    """Tied weights, a fused QKV weight, a vocabulary that does not divide, and an unused weight."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.norm, self.qkv, self.unused = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(2, 2)

    def forward(self, tokens, targets):
        x = self.tokens(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 2)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.head(F.gelu(x + mixed.transpose(1, 2).flatten(2)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @staticmethod
    def inputs():
        return torch.randint(11, (4, 6)), torch.randint(11, (4, 6))


class Vision(nn.Module):
    """Running statistics, a frozen weight, and a dict of outputs of which none is a loss."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        self.features, self.head = nn.Sequential(*layers), nn.Linear(16, 5)
        self.head.bias.requires_grad_(False)

    def forward(self, images):
        features = self.features(images)
        logits = self.head(features.flatten(1))
        return {"logits": logits, "features": features, "best": logits.argmax(1)}

    @staticmethod
    def inputs():
        return (torch.randn(4, 2, 8, 8, dtype=torch.float64, requires_grad=True),)


class Perceptron(nn.Sequential):
    def __init__(self, dropout=0.0):
        super().__init__(nn.Linear(6, 10), nn.Tanh(), nn.Dropout(dropout), nn.Linear(10, 3))

    @staticmethod
    def inputs():
        return (torch.randn(8, 6, dtype=torch.float64),)


def made(kind, *arguments, seed=0):
    torch.manual_seed(seed)
    return kind(*arguments).double()


def batch(kind, seed=0):
    torch.manual_seed(seed)
    return kind.inputs()


def loss_of(output):
    leaves = output.values() if isinstance(output, dict) else [output]
    return sum((x + 1).square().mean() for x in leaves if x.is_floating_point())


def train(model, optimizer, kind, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss_of(model(*batch(kind, step))))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()
