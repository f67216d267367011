"""Random draws have their distributions, and depend on the seed and the shape alone."""

import hashlib
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from mesh.torch import exact

COUNT = 40_000
WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3])


def normal(x):
    return (1 + (x / math.sqrt(2)).erf()) / 2


def truncated(x):
    low, high = normal(torch.tensor([-0.5, 2.0]))
    return ((normal((x - 1) / 2) - low) / (high - low)).clamp(0, 1)


def steps(*chances):
    return lambda x: torch.tensor(chances).cumsum(0)[x.long()]


#: A draw that may fill its argument, and the distribution function.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), lambda x: x),
    "rand_like": (torch.rand_like, lambda x: x),
    "uniform_": (lambda x: x.uniform_(-3, 1), lambda x: (x + 3) / 4),
    "randn": (lambda x: torch.randn(x.shape, device=x.device), normal),
    "randn_like": (torch.randn_like, normal),
    "normal_": (lambda x: x.normal_(2, 3), lambda x: normal((x - 2) / 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 2), lambda x: normal((x - 1) / 2)),
    "trunc_normal_": (lambda x: nn.init.trunc_normal_(x, 1, 2, 0, 5), truncated),
    "exponential_": (lambda x: x.exponential_(2), lambda x: 1 - (-2 * x).exp()),
    "bernoulli": (lambda x: (x + 0.3).bernoulli(), steps(0.7, 0.3)),
    "bernoulli_": (lambda x: x.bool().bernoulli_(0.8), steps(0.2, 0.8)),
    "randint": (lambda x: torch.randint(-2, 1, x.shape, device=x.device) + 2, steps(1 / 3, 1 / 3, 1 / 3)),
    "randint_like": (lambda x: torch.randint_like(x, 2), steps(0.5, 0.5)),
    "random_": (lambda x: x.long().random_(), lambda x: x / 2**63),
    "randperm": (lambda x: torch.randperm(2 * COUNT, device=x.device)[:COUNT], lambda x: x / (2 * COUNT)),
    "multinomial": (lambda x: WEIGHTS.to(x.device).double().multinomial(COUNT, True), steps(*WEIGHTS)),
    "multinomial's second": (
        lambda x: WEIGHTS.to(x.device).expand(COUNT, 4).multinomial(2)[:, 1],
        steps(0.6 / 4 + 0.3 / 7, 0, 0.6 / 9 + 1.8 / 7, 0.3 / 9 + 1.8 / 4),
    ),
    "dropout": (lambda x: F.dropout(x + 0.75, 0.25), steps(0.25, 0.75)),
}


def drawn(name, device, seed=1):
    with exact(seed=seed):
        return DRAWS[name][0](torch.zeros(200, 200, device=device)).cpu().flatten()


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution(name, device):
    x = drawn(name, device).double()
    values, counts = x.unique(return_counts=True)
    # Kolmogorov's bound, which a true sample passes 999 times in 1000.
    assert (counts.cumsum(0) / COUNT - DRAWS[name][1](values)).abs().max() < 1.95 / math.sqrt(COUNT)
    for other in (x.roll(1), drawn(name, device, seed=2).double()):
        assert abs(torch.corrcoef(torch.stack([x, other]))[0, 1]) < 4 / math.sqrt(COUNT)


def test_draws_have_their_recorded_bytes(device):
    digest = hashlib.sha256(b"".join(drawn(name, device).numpy().tobytes() for name in DRAWS))
    assert digest.hexdigest()[:16] == "3bd7c365417be128"


def test_a_draw_depends_on_its_generator_and_not_on_the_layout(device):
    with exact():
        dense, turned = torch.empty(5, 7, device=device), torch.empty(7, 5, device=device).T
        for x in (dense, turned):
            x.normal_(generator=torch.Generator().manual_seed(3))
        assert dense.equal(turned)
        assert exact(seed=1)(F.dropout)(dense).equal(exact(seed=1)(F.dropout)(turned))


def test_dropout_is_the_same_in_place_and_in_inference_mode_and_distributions_work(device):
    x = torch.ones(50, device=device)
    expected = exact(seed=1)(F.dropout)(x)
    for context in (torch.enable_grad, torch.inference_mode):
        with exact(seed=1), context():
            assert F.dropout(own := x.clone(), inplace=True) is own and own.equal(expected)
    assert exact(seed=1)(torch.randn_like)(x).equal(
        exact(seed=1)(lambda: torch.distributions.Normal(0 * x, x).sample())()
    )


def test_orthogonal_weights_are_those_of_lapacks_qr(device):
    with exact():
        weight = nn.init.orthogonal_(torch.empty(9, 30, device=device))
        ours = [torch.linalg.qr(x) for x in (weight + 1, weight.T + 1)]
    torch.testing.assert_close(weight @ weight.T, torch.eye(9, device=device))
    torch.testing.assert_close(ours, [torch.linalg.qr(x) for x in (weight + 1, weight.T + 1)])


def test_attention_drops_the_same_weights_in_both_passes_and_under_either_mask(device):
    q, k = torch.randn(2, 2, 150, 4).to(device), torch.randn(2, 2, 150, 4).to(device)
    v, g = torch.eye(150, device=device).repeat(2, 2, 1, 1), torch.randn(2, 2, 150, 150).to(device)
    inputs, seen = [x.requires_grad_() for x in (q, k, v)], torch.ones(150, 150, device=device).bool().tril()
    with exact(seed=1):
        kept = F.scaled_dot_product_attention(*inputs, dropout_p=0.25, is_causal=True)
        ours = torch.autograd.grad(kept, inputs, g)
    with exact(seed=1):
        assert kept.equal(F.scaled_dot_product_attention(*inputs, seen, 0.25))
    assert (kept[..., seen] == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    plain = ((q @ k.mT / 2).masked_fill(~seen, -math.inf).softmax(-1) * (kept != 0) / 0.75) @ v
    torch.testing.assert_close([kept, *ours], [plain, *torch.autograd.grad(plain, inputs, g)])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bits(is_reentrant, device):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.3).to(device), torch.randn(5, 3, 8).to(device)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=is_reentrant)):
        with exact(seed=1):
            run(own := x.clone().requires_grad_()).sin().sum().backward()
        gradients.append(own.grad)
    assert gradients[0].equal(gradients[1]) and gradients[0].any()
