"""Operators against PyTorch's own samples, and at the sizes and settings that those leave out."""

import functools
import json
import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mesh.torch import NotExact, exact
from mesh.views.pytorch.exact.dispatch import RULES
from mesh.views.pytorch.exact.table import Way
from tests.support.daemons import environment
from tests.support.emulator import emulated
from tests.support.jobs import ROOT

#: OpInfo has no float32 sample that reaches these. Other tests here do.
UNSAMPLED = (
    r"lstm|gru|rnn|rand|normal|uniform|bernoulli|multinomial|exponential|dropout|_weight_norm|linalg_qr"
)
UNSAMPLED += r"|_index_put_impl|_upsample_bicubic2d_aa|_grouped_mm"
EMULATED = pytest.param(
    "emulated",
    marks=[
        pytest.mark.slow,
        pytest.mark.needs("cuda"),
        pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
    ],
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), EMULATED])
def tier(request):
    return request.param


@pytest.fixture
def check(tier):
    """Compares a function's values and gradients with float64's, and their bytes with the CPU's."""

    def evaluate(function, inputs, change):
        inputs = [
            change(x).requires_grad_() if x.is_floating_point() else x.to(change(torch.ones(1)).device)
            for x in inputs
        ]
        y = function(*inputs)
        mixture = (torch.arange(y.numel()) * 5 % 13 - 4).view(y.shape).to(y) / 8
        gradients = torch.autograd.grad(y, [x for x in inputs if x.requires_grad], mixture)
        return [each.detach().cpu() for each in (y, *gradients)]

    def check(function, *inputs, tolerance=1e-5):
        with exact():
            ours = evaluate(function, inputs, torch.clone)
            if tier == "cuda":
                assert all(map(same_bytes, ours, evaluate(function, inputs, torch.Tensor.cuda)))
            if tier == "emulated":
                with emulated():
                    assert all(map(same_bytes, ours, evaluate(function, inputs, torch.clone)))
        for one, wide in zip(ours, evaluate(function, inputs, torch.Tensor.double), strict=True):
            assert one.shape == wide.shape and (one - wide).abs().max() <= tolerance * wide.abs().max()
        return ours

    return check


def same_bytes(one, other):
    return one.numpy().tobytes() == other.numpy().tobytes()


@pytest.mark.needs("expecttest")
@pytest.mark.timeout(1800)
def test_opinfo_samples_have_float64s_values_and_gradients_and_the_same_bytes_in_any_layout(tier):
    most = 10_000 if os.environ.get("MESH_TEST_SLOW") and tier != "emulated" else 5
    command = sys.executable, "-m", "tests.pytorch.exact.opinfo", tier, str(most)
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment()))
    assert not report["failed"]
    ours = {
        name.strip("_")
        for name, rule in RULES.items()
        if rule.way is not Way.NATIVE and not re.match(UNSAMPLED, name)
    }
    assert not ours - {name.strip("_") for name in report["reached"]}


def written_order(terms):
    """Chunks of 8192; in each, term j goes to slot j mod 1024, and the slots are added in pairs."""
    totals = []
    for start in range(0, len(terms), 8192):
        slots = np.zeros(1024, np.float32)
        for row in np.array_split(chunk := terms[start : start + 8192], range(1024, len(chunk), 1024)):
            slots[: len(row)] += row
        while len(slots) > 1:
            slots = slots[::2] + slots[1::2]
        totals.append(slots[0])
    return totals[0] if len(totals) == 1 else written_order(np.array(totals))


@pytest.mark.parametrize("length", [1, 31, 33, 1023, 1025, 8192, 8193, 20_011])
def test_a_sum_has_the_written_order_along_any_axis(length, check):
    x = torch.randn(2, length, 3)
    expected = torch.tensor([[written_order(column) for column in matrix.T] for matrix in x.numpy()])
    assert same_bytes(check(lambda x: x.sum(1), x)[0], expected)
    assert same_bytes(check(lambda x: x.sum(2), x.mT.contiguous())[0], expected)
    if length > 1:
        for axis, y in ((1, x), (2, x.mT.contiguous())):
            check(lambda y, axis=axis: y.var(axis), y)
            check(lambda y, axis=axis: y.softmax(axis) + y.log_softmax(axis), y)


def test_a_long_product_is_cut_into_chains(check):
    check(F.linear, torch.randn(3, 40_000), torch.randn(5, 40_000), torch.randn(5))
    check(lambda a, b: a.T @ b, torch.randn(600, 301), torch.randn(600, 200))


@pytest.mark.parametrize("seed", range(24))
def test_a_square_convolution_has_the_bits_of_the_general_one(seed, check):
    draw = random.Random(seed)
    size, stride = draw.choice([1, 2, 3, 4, 7, 16]), draw.choice([1, 2, 3, 4, 16])
    padding, channels, filters = draw.randrange(size), draw.choice([1, 3, 4, 20]), draw.choice([1, 8, 35])
    x = torch.randn(draw.randint(1, 3), channels, size + draw.randrange(20), size + draw.randrange(20))
    weight, bias = torch.randn(filters, channels, size, size), torch.randn(filters)
    if seed % 2:
        x = x.contiguous(memory_format=torch.channels_last)
    square = check(lambda *given: F.conv2d(*given, stride, padding), x, weight, bias)
    with exact():
        general = F.conv3d(x[:, :, None], weight[:, :, None], bias, stride, (0, padding, padding))[:, :, 0]
    assert same_bytes(square[0], general)
    extra = draw.randrange(stride)
    if (min(square[0].shape[2:]) - 1) * stride + size + extra > 2 * padding:
        check(lambda y, w: F.conv_transpose2d(y, w, None, stride, padding, extra), square[0], weight)


@pytest.mark.parametrize("keys", [300, 1100])
def test_attention_over_several_blocks(keys, check):
    q, k, v = torch.randn(2, 4, 300, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 5)

    def attend(q, k, v, mask=None, **options):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)

    causal = check(lambda *qkv: attend(*qkv, is_causal=True), q, k, v)
    masked = check(attend, q, k, v, torch.ones(300, keys, dtype=torch.bool).tril())
    assert all(map(torch.equal, causal, masked))
    for shape in ((300, keys), (1, 4, 300, keys), (2, 1, 1, keys)):
        check(attend, q, k, v, torch.randn(shape))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, "relu", "projected"])
@pytest.mark.parametrize("has_biases", [True, False])
def test_recurrent_layers_and_cells(kind, has_biases, check):
    kind, more = {"relu": (nn.RNN, {"nonlinearity": "relu"}), "projected": (nn.LSTM, {"proj_size": 3})}.get(
        kind, (kind, {})
    )
    layer = kind(4, 6, 2, bias=has_biases, batch_first=True, bidirectional=True, **more)
    cell = getattr(nn, f"{kind.__name__}Cell")(4, 6, has_biases, *more.values() if kind is nn.RNN else ())

    def flat(module, change=lambda x: x):
        def run(x, *weights):
            results = torch.func.functional_call(
                module, dict(zip(dict(module.named_parameters()), weights, strict=True)), (change(x),)
            )
            leaves = torch.utils._pytree.tree_leaves(results)
            return torch.cat(
                [each.flatten() for each in leaves if each is not None and each.is_floating_point()]
            )

        return run

    def packed(x):
        return nn.utils.rnn.pack_padded_sequence(x, [2, 5, 3], batch_first=True, enforce_sorted=False)

    for module, change in ((layer, lambda x: x), (layer, packed), (cell, lambda x: x[:, 0])):
        check(flat(module, change), torch.randn(3, 5, 4), *(p.detach() for p in module.parameters()))


def test_what_the_samples_leave_out(check):
    x, ids = torch.randn(2, 3, 9, 14), torch.randint(5, (7, 300))
    check(lambda x: F.interpolate(x, (4, 20), mode="bicubic", antialias=True), x)
    check(lambda v, g: torch._weight_norm(v, g), x, torch.randn(2, 1, 1, 1))
    check(lambda table, ids: F.embedding(ids, table), torch.randn(5, 70), ids)
    check(lambda x, ids: x[ids, :, ids % 3], torch.randn(5, 2, 3), ids)
    check(lambda x: x.cumsum(0), torch.randn(50, 600))
    for images in (torch.randn(3, 40, 33, 35), torch.randn(3, 33, 35, 40).permute(0, 3, 1, 2)):
        check(lambda x: F.max_pool2d(F.batch_norm(x, None, None, training=True), 3, 2, 1), images)
    check(lambda a, b: (a / b).exp(), torch.randn(2, 1, 3, 1, 2, 1), 2 + torch.rand(1, 2, 1, 3, 1, 4))


def test_second_derivatives(check):
    def curvature(function):
        def penalty(x):
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                (slope,) = torch.autograd.grad(function(x).sum() + (x * x).sum(), x, create_graph=True)
            return slope * slope

        return penalty

    for function in (
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.scaled_dot_product_attention(x, x.sin(), x.detach(), is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, x @ x.mT).abs(),
        lambda x: F.layer_norm(F.gelu(x), [4]).sin(),
    ):
        check(curvature(function), torch.randn(1, 2, 130, 4), tolerance=1e-4)


def test_dropout_and_attention_take_zeros_without_memory_and_every_kind_of_derivative():
    def attend(x, rate=0.0):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    @exact(seed=1)
    def slope(function, **options):
        return torch.autograd.grad(function(x).sum(), x, **options)[0]

    x = torch.randn(2, 130, 4, requires_grad=True)
    assert not slope(lambda x: attend(x).sgn()).any() and not slope(lambda x: F.dropout(x).sgn()).any()
    torch.testing.assert_close(*(slope(lambda x: attend(x, 0.5), create_graph=on) for on in (False, True)))
    with exact():
        transformed = torch.func.grad(lambda x: attend(x).sum())(x)
        with pytest.raises(NotExact, match=r"dropout under torch\.func"):
            torch.func.grad(lambda x: attend(x, 0.5).sum())(x)
    torch.testing.assert_close(transformed, slope(attend))


def test_a_contraction_does_not_depend_on_its_batch():
    x, w = torch.randn(8, 300), torch.randn(300)
    with exact():
        for contract in (torch.inner, torch.matmul, F.linear, lambda x, w: torch.einsum("bi,i->b", x, w)):
            assert contract(x, w).equal(torch.cat([contract(row[None], w) for row in x]))


def test_of_equal_values_the_first_comes_first_and_the_last_write_stays(device):
    x = torch.tensor([0.0, 2.0, -0.0, torch.nan, 2.0, -1.0, -torch.nan, 0.0], device=device).repeat(500)
    expected = sorted(range(len(x)), key=lambda i: [1, 2, 1, 3, 2, 0, 3, 1][i % 8])
    with exact():
        assert x.argsort().tolist() == expected and x.topk(7, largest=False).indices.tolist() == expected[:7]
        assert x.topk(3).indices.tolist() == [3, 6, 11] and x.nan_to_num().max(0).indices == 1
        places, values = torch.arange(4000, device=device) % 2, torch.arange(4000.0, device=device)
        out = torch.zeros(2, device=device)
        for written in (
            out.scatter(0, places, values),
            out.index_put([places], values),
            out.index_copy(0, places, values),
        ):
            assert written.tolist() == [3998, 3999]
        assert torch.tensor([torch.nan, -torch.inf, 1e30, -2.7], device=device).long().tolist() == [
            0,
            2**39 - 2**63,
            2**63 - 2**39,
            -2,
        ]


#: The largest error in units in the last place, and any further arguments.
FUNCTIONS = dict.fromkeys(("sin", "cos", "expm1", "log1p", "log2", "log10", "exp2", "atan", "sinh"), (0.51,))
FUNCTIONS |= dict.fromkeys(("cosh", "erf", "erfc", "erfinv", "sqrt"), (0.51,))
FUNCTIONS |= {
    "pow": (0.51, -2.75),
    "atan2": (0.51, torch.tensor(-0.3)),
    "tan": (2.5,),
    "asin": (3,),
    "acos": (3,),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementary_function_is_near_float64s_for_floats_of_every_size(name, device):
    most, *rest = FUNCTIONS[name]
    x = torch.arange(-(2**31), 2**31, int(os.environ.get("MESH_TEST_STRIDE", 8191))).int().view(torch.float32)
    x = torch.cat(
        [x, torch.tensor([0.0, -0.0, 1, -1, torch.inf, -torch.inf]), torch.arange(1e5) * torch.pi / 2]
    )
    with exact():
        ours = getattr(torch, name)(x.to(device), *rest).cpu()
    wide = getattr(torch, name)(x.double(), *rest)
    near, is_real = wide.float(), wide.float().isfinite()
    error = (ours - wide).abs()[is_real].numpy() / np.spacing(near[is_real].abs().numpy()).clip(max=2.0**104)
    assert error.max() <= most and ours[~is_real].nan_to_num(7).equal(near[~is_real].nan_to_num(7))
    assert ours.signbit()[is_real].equal(near.signbit()[is_real])


def test_a_convolutions_weight_gradient_is_cut_into_its_written_pieces(device):
    """4,096 places and 36,864 results give 16 pieces, each of which is here one example."""
    with exact(seed=0):
        x, g = torch.randn(2, 16, 64, 16, 16, device=device)
        gradient = functools.partial(torch.nn.grad.conv2d_weight, weight_size=(64, 64, 3, 3), padding=1)
        pieces = [gradient(a[None], grad_output=b[None]) for a, b in zip(x, g, strict=True)]
        assert gradient(x, grad_output=g).equal(torch.stack(pieces).sum(0))


def test_running_statistics_keep_their_shape(device):
    x, flat, wide = (
        torch.randn(5, 3, device=device),
        *(torch.ones(2, *lead, 3, device=device) for lead in ((), (1,))),
    )
    with exact():
        for statistics in (flat, wide):
            torch.nn.functional.batch_norm(x, *statistics, training=True)
    assert flat.equal(wide[:, 0]) and (flat != 1).all()


def test_the_docs_list_every_operator():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/operators.md").read_text().partition("## Covered")[2]))
    assert listed == {name.removesuffix("_") if name[-2:] != "__" else name for name in RULES}
