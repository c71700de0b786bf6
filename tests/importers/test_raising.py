"""Formulas become fused operators where they are those, and stay spelt out where they only look like them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ge_builder
from tests.support.imported import assert_same, operators_of, run

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
LOWEST = torch.finfo(torch.float32).min


def distance(x):
    positions = torch.arange(x.shape[2])
    return positions[:, None] - positions


def attend(x, change, keys=lambda x: x):
    return change(x @ keys(x.cos()).mT / 3).softmax(-1) @ keys(x.sin())


def hiding(x, hidden):
    return attend(x, lambda scores: scores.masked_fill(hidden, LOWEST))


def normal(x, axis=-1):
    return x * (x.pow(2).mean(axis, keepdim=True) + 1e-3).rsqrt()


def rotated(x, first, second):
    return x * x[:, :1].cos() + torch.cat([-second, first], -1) * x[:, :1].sin()


FUSED = {
    "no mask": ("PromptFlashAttention", lambda x: attend(x, lambda scores: scores)),
    "causal": ("PromptFlashAttention", lambda x: hiding(x, distance(x) < 0)),
    "band": ("PromptFlashAttention", lambda x: hiding(x, (distance(x) < -1) | (distance(x) >= 3))),
    "triu": ("PromptFlashAttention", lambda x: hiding(x, torch.ones_like(distance(x), dtype=torch.bool).triu(1))),
    "added": ("PromptFlashAttention", lambda x: attend(x, lambda s: s + torch.where(distance(x) >= 0, 0.0, LOWEST))),
    "grouped": ("PromptFlashAttention", lambda x: attend(x, torch.clone, lambda y: y[:, :2].repeat_interleave(2, 1))),
    "tiled": ("PromptFlashAttention", lambda x: attend(x, torch.clone, lambda y: y[:, :2].repeat(1, 2, 1, 1))),
    "padded": ("PromptFlashAttention", lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1, None, :, 0] > 0)),
    "one query": ("IncreFlashAttention", lambda x: F.scaled_dot_product_attention(x[:, :, :1], x, x)),
    "norm": ("RmsNorm", lambda x: x[0, 0, 0] * normal(x)),
    "norm by a root": ("RmsNorm", lambda x: x / ((x * x).mean(-1, keepdim=True) + 0.1).sqrt()),
    "norm from 1": ("GemmaRmsNorm", lambda x: normal(x) * (1 + x[0, 0, 0])),
    "rotary": ("RotaryMul", lambda x: rotated(x, *x.chunk(2, -1))),
    "gated": ("SwiGlu", lambda x: x[..., :4] * F.silu(x[..., 4:])),
}
ALIKE = {
    "an empty first row": ("PromptFlashAttention", lambda x: hiding(x, distance(x) <= 0)),
    "too few keys": (
        "PromptFlashAttention",
        lambda x: attend(x[:, :, :5], lambda s: s.masked_fill(distance(s)[:, :3] < 2, LOWEST), lambda y: y[:, :, :3]),
    ),
    "keys by the data": ("PromptFlashAttention", lambda x: hiding(x, x[..., :1] > 0)),
    "a weak mask": ("PromptFlashAttention", lambda x: attend(x, lambda s: s.masked_fill(distance(x) < 0, -3.0))),
    "a bias": ("PromptFlashAttention", lambda x: attend(x, lambda scores: scores - distance(x))),
    "all but a band": ("PromptFlashAttention", lambda x: hiding(x, (distance(x) > 0) & (distance(x) < 3))),
    "another axis": ("RmsNorm", lambda x: normal(x, 1)),
    "another mean": ("RmsNorm", lambda x: x.cos() * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()),
    "swapped halves": ("RotaryMul", lambda x: rotated(x, x[..., 4:], x[..., :4])),
    "unequal parts": ("RotaryMul", lambda x: rotated(x, x[..., :2], x[..., 2:])),
    "a broadcast gate": ("SwiGlu", lambda x: F.silu(x[..., :1]) * x),
}


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("varies", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUSED | ALIKE)
def test_formulas(name, varies):
    torch.manual_seed(0)
    op_type, function = (FUSED | ALIKE)[name]
    x, sizes = torch.randn(2, 4, 9 if varies else 6, 8), ({2: torch.export.Dim.DYNAMIC},) if varies else None
    graph = ge_builder.from_torch(Formula(function), (torch.zeros(2, 4, 6, 8),), dynamic_shapes=sizes)
    assert_same(run(graph, x)[0], function(x))
    assert operators_of(graph)[op_type] == (name in FUSED)
