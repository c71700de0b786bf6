"""Each converter against PyTorch, at sizes that the import never saw."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import ge_builder
from tests.support.imported import assert_same, run


def written(x, write):
    y = x.clone()
    write(y)
    return y


def through_views(x):
    y = x.clone()
    row, flat, copy = y[0], y.view(-1), y.transpose(1, 2).reshape(-1)
    y[:, 1:3].mul_(2)
    y.transpose(0, 2)[::2].add_(1)
    flat[-1] = 7
    y.split(3, -1)[1].neg_()
    return y, row + 0, flat + 0, copy + 0


def order(x):
    return x.argsort(-1)


ELEMENTWISE = {
    "unary": lambda x: [f(x) for f in (torch.abs, torch.exp, torch.erf, torch.sin, torch.sign, torch.atan, torch.exp2)],
    "positive": lambda x: [f(x.abs() + 1) for f in (torch.log, torch.log2, torch.log10, torch.rsqrt, torch.acosh)],
    "rounding": lambda x: [f(x * 3) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac)],
    "activations": lambda x: [f(x) for f in (F.silu, F.gelu, F.elu, F.mish, F.hardswish, F.hardsigmoid, F.relu6)],
    "decomposed": lambda x: [f(x) for f in (F.softplus, F.selu, F.celu, F.softsign, F.tanhshrink, F.logsigmoid)],
    "parameters": lambda x: (F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.3), F.glu(x), F.prelu(x, x[0, 0, :1])),
    "arithmetic": lambda x: (2 - x, x / 3, 3 / x, x**3, 2**x, torch.add(x, x[0], alpha=2), torch.sub(x, 1, alpha=3)),
    "integers": lambda x: ((n := order(x) - 3) // 2, n % 4, n.fmod(2), n / 2, n.div(2, rounding_mode="trunc"), n * 0.5),
    "bits": lambda x: ((n := order(x)) & 3, n | 1, n ^ 5, ~n, n >> 1, (x > 0) & (x < 1), ~(x > 0), (x > 0) ^ (x > 1)),
    "bools": lambda x: ((x > 0) + (x > 1), (x > 0) * (x < 1), (x > 0) * 2.5, torch.logical_and(x, order(x))),
    "comparisons": lambda x: (order(x) > 2.5, order(x) == order(-x), x <= order(x), x.log().isnan(), x.isfinite()),
    "choices": lambda x: (torch.where(x > 0, x, 2), x.masked_fill(x < 0, -torch.inf), x.log().nan_to_num(3.0)),
    "bounds": lambda x: (x.clamp(-1, 0.5), x.clamp(min=x[0]), x.clamp(max=0), torch.max(x, -x), x.lerp(-x, 0.25)),
    "dtypes": lambda x: ((x * 4).int(), x.double() + x, x.half() * 0.1, x.bool(), x.view(torch.int32)),
    "complex": lambda x: torch.view_as_real(
        torch.view_as_complex(x.unflatten(-1, (3, 2))).transpose(0, 1) * torch.polar(x[0, 0, :3].abs(), x[1, 0, :3]) * 2
    ),
}
SHAPES = {
    "views": lambda x: (x.flatten(), x.flatten(0, 1), x.view(2, -1, 2, 3), x[:, None], x[:1].squeeze(0), x[0].T, x.mT),
    "orders": lambda x: (
        x.permute(2, 0, 1),
        x.movedim(0, -1),
        x.flip(1, 2),
        x.roll(2, 2),
        x[..., None].transpose(2, 3),
    ),
    "slices": lambda x: (x[:, 1:], x[:, -1], x[:, -2:], x[:, :-1], x[..., 1::2], x[1], x.narrow(1, 1, 2)),
    "by sizes": lambda x: (x[:, x.shape[1] - 2], x[:, x.shape[1] - 2 :], x.flatten(1)[:, : x.shape[1]]),
    "joins": lambda x: (torch.cat([x, order(x)], 1), torch.stack([x, -x], -1), *x.chunk(2, -1), *x.unbind(0)),
    "splits": lambda x: (*x.split([1, 5], 2), *x.split(4, 2), *x.tensor_split(3, 2)),
    "repeats": lambda x: (x[:1].expand(3, -1, -1), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.tile(2)),
    "pads": lambda x: (F.pad(x, (1, 2, 0, 1), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, -1), "replicate")),
    "parts": lambda x: (x.unfold(2, 3, 2), x[:, :3].diagonal(1, 1, 2), x.tril(1), x.triu(x.shape[1] - 4)),
    "made": lambda x: (
        torch.arange(x.shape[1]),
        torch.arange(1, x.shape[1], 2),
        torch.arange(0, 2, 0.25),
        torch.full((x.shape[1], 2), x.shape[1]),
        torch.ones_like(x, dtype=torch.int32),
        torch.eye(x.shape[1]),
        torch.linspace(0, 1, 5),
        torch.tensor([1.5, 2]),
        F.one_hot(order(x), 6),
    ),
    "sizes": lambda x: (x / x.shape[1], x * x.shape[1] ** -0.5, x + x.shape[1] // 2, x + x.shape[1] % 3, x.shape[1]),
    "items": lambda x: x + order(x)[0, 0, 0].item(),
}
INDEXING = {
    "reads": lambda x: (x[:, :, order(x)[0, 0] - 3], x.gather(2, order(x)), x.index_select(2, order(x)[1, 0, :2])),
    "several": lambda x: (x[order(x) % 2, :, order(x)], x[:, order(x)[0] % 2, order(x)[1]]),
    "embedding": lambda x: F.embedding(order(x), x[0].T),
    "scatters": lambda x: (x.scatter(2, order(x)[..., :2], x), x.scatter(2, order(x)[..., :1], 5.0)),
    "sums": lambda x: (x.scatter_add(2, order(x) // 2, x), x.index_add(2, order(x)[0, 0] // 2, x, alpha=2)),
    "puts": lambda x: (
        written(x, lambda y: y.__setitem__((..., order(x)[0, 0, :2] - 6), 1.0)),
        written(x, lambda y: y.__setitem__((torch.tensor([1, 0]), slice(None), order(x)[0, 0, :2]), x[..., 0])),
        written(x, lambda y: y.__setitem__(x > 0, 0.0)),
        x.index_put((order(x)[0, 0] % 2,), x[0], accumulate=True),
        x.index_copy(2, order(x)[0, 0], x),
    ),
    "in place": lambda x: (
        written(x, lambda y: y[:, -1].zero_()),
        written(x, lambda y: y[..., 2:4].copy_(x[0, 0, 0])),
        written(x, lambda y: y.masked_fill_(y > 0, 1).unsqueeze_(0).clamp_(min=-1)),
    ),
    "through views": through_views,
}
REDUCTIONS = {
    "plain": lambda x: (
        x.sum(),
        x.sum((0, 2), keepdim=True),
        x.mean(1),
        x.prod(-1),
        x.amax(1),
        x.min(),
        (x > 0).sum(1),
    ),
    "truth": lambda x: ((x > 1).any(1), (x > -2).all(), x.any()),
    "positions": lambda x: (x.argmax(), x.argmin(1, keepdim=True), *x.max(1), *x.min(2, keepdim=True)),
    "spread": lambda x: (x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x, -1), x.norm(dim=1), x.logsumexp(1)),
    "running": lambda x: (x.cumsum(1), (x > 0).cumsum(-1), x.softmax(1), x.log_softmax(-1), x.diff(dim=1)),
    "orders": lambda x: (*x.topk(2, 1), *x.topk(3, largest=False), *x.sort(1, descending=True)),
    "counts": lambda x: (x.histc(5, -1, 1), order(x).float().histc(4, 0, 3), torch.searchsorted(x.sort()[0], x / 2)),
}
LAYERS = {
    "products": lambda x: (x @ x[0].T, x @ x.mT, x @ x[0, 0], x[0, 0] @ x.mT, F.linear(x, x[0, :2], x[1, 0, :2])),
    "with sums": lambda x: (torch.addmm(x[0, 0], x[0].T, x[1]), torch.baddbmm(x[:, :1], x.mT, x, beta=2, alpha=3)),
    "einsum": lambda x: (
        torch.einsum("bij,bkj->bik", x, x),
        torch.einsum("bij,j->b", x, x[0, 0]),
        x[0, 0].outer(x[1, 0]),
    ),
    "long einsum": lambda x: (torch.einsum("aij,bkj,akm->ib", x, x, x), torch.einsum("...j,j", x, x[0, 0])),
    "norms": lambda x: (
        F.layer_norm(x, [6], x[0, 0], x[1, 0]),
        F.layer_norm(x, [6]),
        F.rms_norm(x, [6]),
        F.normalize(x),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, -x, x),
        F.scaled_dot_product_attention(x[None], x[None, :1], x[None, 1:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x[None, :, 1:], x[None], x[None], is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(x[None], x[None], x[None], x[0] @ x[1].T > 2),
        F.scaled_dot_product_attention(x[None], x[None], x[None], (x @ x.mT).masked_fill(x[..., :1] > 0, -torch.inf)),
    ),
    "losses": lambda x: (F.mse_loss(x, -x), F.cross_entropy(x[0], order(x)[1, :, 0]), F.cosine_similarity(x, x + 1)),
}
KERNEL = torch.linspace(-1, 1, 36).reshape(2, 2, 3, 3)
IMAGES = {
    "conv": lambda x: (F.conv2d(x, KERNEL, KERNEL[0, :, 0, 0], 1, (1, 0)), F.conv2d(x[None], KERNEL[:, :1], groups=2)),
    "same": lambda x: (
        F.conv2d(x, KERNEL[..., :2], padding="same"),
        F.conv3d(x[None, None], KERNEL[:, None], padding=1),
    ),
    "conv1d": lambda x: (
        F.conv1d(x.mT[:, :2], KERNEL[0, :, :1], None, 1, 2, 2, 2),
        F.conv1d(x[:, :3], KERNEL[0], None, 2),
    ),
    "transposed": lambda x: (F.conv_transpose2d(x, KERNEL, None, 2, 1, 1), F.conv_transpose1d(x[:, :2], KERNEL[0])),
    "pools": lambda x: (F.max_pool2d(x, 3, (1, 2), 1), F.avg_pool2d(x, 3, 1, 1), F.max_pool1d(x, 4, ceil_mode=True)),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool1d(x, 4), F.avg_pool1d(x, 2)),
    "norms": lambda x: (
        F.batch_norm(x[None], x[:, 0, 0], x[:, 0, 1].abs() + 1, x[:, 0, 2], x[:, 0, 3]),
        F.group_norm(x.mT, 3, x[0, 0], x[1, 0]),
        F.instance_norm(x[None]),
    ),
    "resized": lambda x: [F.interpolate(x[None, :, :3], scale_factor=2, mode=m) for m in ("nearest", "bilinear")],
    "shuffled": lambda x: F.pixel_shuffle(x.mT[:, :4, None], 2),
}
GROUPS = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "layers": LAYERS,
    "images": IMAGES,
}


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x):
        return {name: case(x) for name, case in self.cases.items()}


def check(cases, rows, *, decomposed=False):
    torch.manual_seed(0)
    module, x = Cases(cases), torch.randn(2, rows, 6)
    sizes = ({1: torch.export.Dim.DYNAMIC},) if rows != 5 else None
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, (torch.randn(2, 5, 6),), dynamic_shapes=sizes)
        graph = ge_builder.from_torch(program.run_decompositions() if decomposed else program)
        results = iter(run(graph, x))
        for name, expected in module(x).items():
            for index, tensor in enumerate(torch.utils._pytree.tree_leaves(expected)):
                assert_same(next(results), tensor, f"{name}[{index}]")
    assert next(results, None) is None


@pytest.mark.parametrize("group", GROUPS)
def test_operators_at_fixed_sizes(group):
    check(GROUPS[group], 5)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_operators_at_a_size_that_the_import_never_saw(group):
    check(GROUPS[group], 9)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_a_program_that_was_decomposed(group):
    check(GROUPS[group], 5, decomposed=True)
