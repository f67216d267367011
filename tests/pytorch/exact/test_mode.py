"""What exact mode refuses, what it sets, and the forms of PyTorch's optimisers."""

import copy
import inspect
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mesh.errors import BadValue
from mesh.kernels.nn.activations import Curve, activate
from mesh.kernels.nn.cross_entropy import cross_entropy
from mesh.kernels.nn.layer_norm import normalize
from mesh.torch import NotExact, exact
from mesh.views.pytorch.exact import optimizers
from mesh.views.pytorch.exact.dispatch import is_exact
from mesh.views.pytorch.exact.layouts import are_apart

x = torch.linspace(0.1, 0.9, 12).view(3, 4)


@torch.library.custom_op("tests::double", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("tests::version", mutates_args=(), device_types=None)
def version() -> int:
    return 7


def test_a_library_may_ask_for_its_version_as_torchvision_does_on_import():
    with exact():
        assert torch.ops.tests.version() == 7


REFUSED = {
    "the operator aten.lgamma": lambda: x.lgamma(),
    "the operator aten._fft_r2c": lambda: torch.fft.rfft(x),
    "the operator tests.double": lambda: custom(x),
    "aten.mm for torch.float64": lambda: x.double() @ x.double().T,
    "aten.sum for torch.float64": lambda: x.sum(dtype=torch.float64),
    "aten.add for torch.bfloat16": lambda: x.bfloat16() + 1,
    "aten.rand for torch.float64": lambda: torch.rand(3, dtype=torch.float64),
    "aten.mul for torch.complex64": lambda: x * 1j,
    "aten.scaled_dot_product_attention for torch.float16": lambda: F.scaled_dot_product_attention(
        *[x.half()] * 3
    ),
    "aten.add for torch.sparse_coo": lambda sparse=x.to_sparse(): x + sparse,
    "adding through an index for torch.float64": lambda: x.double().index_put_(
        [x.long()], x.double()[0], True
    ),
    "aten.mm for torch.bfloat16.*no autocast": lambda: torch.autocast("cpu")(torch.mm)(x, x.T),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_is_not_covered_is_refused_with_its_name_and_the_users_line(what):
    with exact(), pytest.raises(NotExact, match=f"exact mode does not cover {what}") as caught:
        REFUSED[what]()
    assert f"at {__file__}, line {inspect.getsourcelines(REFUSED[what])[1]}" in str(caught.value)


def test_flushed_subnormals_and_an_unknown_precision_are_refused():
    with pytest.raises(BadValue, match="precision cannot be 'tf32'"):
        exact(precision="tf32")
    try:
        if torch.set_flush_denormal(True):
            with exact(), pytest.raises(NotExact, match="flushes subnormals"):
                x * x
    finally:
        torch.set_flush_denormal(False)


MISTAKES = [
    lambda: x @ x,
    lambda: x.T.lerp(x, 0.5),
    lambda: x[0].clone().div_(x),
    lambda: x.long().div_(2),
    lambda: x.sum(2),
    lambda: x.softmax(-3),
    lambda: F.conv1d(x[None], torch.ones(2, 2, 3)),
    lambda: F.conv2d(x[None, None], torch.ones(2, 1, 5, 5)),
    lambda: F.layer_norm(x, [3]),
    lambda: F.batch_norm(x, torch.zeros(3), torch.ones(3)),
    lambda: F.cross_entropy(x, torch.tensor([0, 1, 4])),
    lambda: F.cross_entropy(x, torch.tensor([0, 1, -1])),
    lambda: F.binary_cross_entropy(x + 1, x),
    lambda: x.index_add(0, torch.tensor([3]), x[:1]),
    lambda: x.scatter_add(1, torch.tensor([[4]]), x),
    lambda: x.index_put([torch.tensor([-4, 0])], x[:2]),
    lambda: x.topk(5),
    lambda: (-x).multinomial(1),
    lambda: nn.LSTM(3, 3)(x),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_pytorch_refuses_is_still_an_error(mistake):
    with pytest.raises((RuntimeError, IndexError)):
        mistake()
    with exact(), pytest.raises((RuntimeError, IndexError)):
        mistake()


def test_results_go_in_place_and_to_out_even_where_operands_overlap():
    with exact():
        expected, out, y = x.exp(), torch.empty(0), x.clone()
        assert torch.exp(x, out=out) is out and out.equal(expected) and y.exp_() is y and y.equal(expected)
        assert y.div_(y[0]).equal(expected / expected[0])
        assert torch.mm(x, x.T, out=out).equal(x @ x.T) and torch.rand(2, 2, out=out).shape == (2, 2)
        assert torch.softmax(x, 1, out=out).equal(x.softmax(1))
        assert torch.max(x, 1, out=(out, torch.empty(0).long()))[0].equal(x[:, -1])


def test_leaving_restores_pytorch_and_other_threads_never_enter():
    def facts():
        torch.manual_seed(0)
        return torch.rand(3).tolist(), F.dropout(x).tolist()

    def settings():
        backends = torch.backends
        return (
            backends.cudnn.enabled,
            backends.mha.get_fastpath_enabled(),
            torch.optim.Adam.step,
            dict(vars(nn.init)),
        )

    plain, before, others = facts(), settings(), []
    with pytest.raises(ZeroDivisionError), exact():
        with exact():
            ours = facts()
        assert facts() == ours and ours[0] != plain[0] and ours[1] != plain[1]
        (thread := threading.Thread(target=lambda: others.append(facts()))).start()
        thread.join()
        raise ZeroDivisionError
    assert [plain] == [facts()] == others and settings() == before


def test_two_threads_may_share_a_decorated_function():
    both, first_has_left, seen = threading.Barrier(2), threading.Event(), []
    shared = exact()(lambda *waits: [wait() for wait in waits])

    def second():
        both.wait()
        with exact():
            shared(both.wait, first_has_left.wait)
            seen.append(is_exact())

    (thread := threading.Thread(target=second)).start()
    shared(both.wait, both.wait)
    seen.append(is_exact())
    first_has_left.set()
    thread.join()
    assert seen == [False, True]


def test_autograd_notices_a_write_through_a_list():
    with exact():
        z = (y := x.clone().requires_grad_() + 1).square().sum()
        with torch.no_grad():
            torch._foreach_mul_([y], 2.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            z.backward()


def test_compiled_scripted_and_inferring_code_has_the_same_bits(device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().to(device)
    traced = torch.jit.trace(lambda x: (x.sigmoid() * x + 1).exp(), tokens := x[None].to(device))
    with exact():
        expected = layer(tokens)
        assert torch.compile(layer)(tokens).equal(expected)
        assert all(traced(tokens).equal((tokens.sigmoid() * tokens + 1).exp()) for _ in range(4))
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                assert layer(tokens).equal(expected)


OPTIMIZERS = {
    name: {}
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
}
OPTIMIZERS |= {"AdamW": {"amsgrad": True}, "RMSprop": {"centered": True, "momentum": 0.5}}
OPTIMIZERS |= {"SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, "LBFGS": {"max_iter": 2}}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_has_the_same_bits_in_every_form_and_follows_float64(name, device):
    kind, start = getattr(torch.optim, name), nn.Linear(4, 3)

    def train(where, dtype=torch.float32, **form):
        model = copy.deepcopy(start).to(where, dtype)
        optimizer, average = (
            kind(model.parameters(), 0.05, **OPTIMIZERS[name], **form),
            torch.optim.swa_utils.AveragedModel(model),
        )

        def closure():
            optimizer.zero_grad()
            (loss := (model(x.to(where, dtype)) - 1).square().mean()).backward()
            nn.utils.clip_grad_norm_(
                model.parameters(), 0.5 + 9 * (name == "LBFGS"), foreach=form.get("foreach")
            )
            return loss

        for _ in range(7):
            optimizer.step(closure)
            average.update_parameters(model)
        return nn.utils.parameters_to_vector([*model.parameters(), *average.parameters()]).cpu()

    forms = [
        {key: on}
        for key in ("foreach", "fused")
        # PyTorch refuses to fuse this one on a GPU.
        if key in inspect.signature(kind).parameters and (name, key, device) != ("Adagrad", "fused", "cuda")
        for on in (False, True)
    ]
    with exact():
        ours = train("cpu")
        assert all(train(device, **form).equal(ours) for form in forms or [{}])
    torch.testing.assert_close(ours, train("cpu", torch.float64).float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{"weight_decay": 0}, {"weight_decay": 0.3, "betas": (0.6, 0.7)}])
def test_adam_in_one_launch_has_the_bits_of_pytorchs_formulas(kind, options, device, monkeypatch):
    def train():
        torch.manual_seed(0)
        weights = [torch.randn(shape) for shape in ((), (1031,), (5, 4, 3, 2))]
        weights.append(weights[2].contiguous(memory_format=torch.channels_last))
        weights = [nn.Parameter(weight.to(device)) for weight in weights]
        optimizer = kind(weights, 0.05, fused=True, **options)
        for step, size in enumerate((1, 1e-22, 0, 1e18, 1)):
            for number, weight in enumerate(weights):
                weight.grad = None if step == number else torch.randn_like(weight) * size
            optimizer.step()
        assert all(weight._version for weight in weights)
        tensors = *weights, *(value for state in optimizer.state.values() for value in state.values())
        return [tensor.detach().cpu().numpy().tobytes() for tensor in tensors]

    with exact(), mock.patch.object(optimizers, "launch", wraps=optimizers.launch) as launch:
        ours = train()
        monkeypatch.setattr(optimizers, "_is_usual", lambda _: False)
        assert ours == train() and launch.call_count == 16


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("oddity", ["twice", "negated", "steps of two shapes"])
def test_adam_leaves_odd_tensors_to_pytorchs_formulas(oddity, device):
    def train():
        weights = [nn.Parameter(torch.zeros(3, device=device)) for _ in range(2)]
        optimizer = torch.optim.Adam(weights + weights[:1] * (oddity == "twice"), 0.1, foreach=False)
        for _ in range(2):
            for weight in weights:
                ones = torch.ones_like(weight)
                weight.grad = torch._neg_view(ones) if oddity == "negated" else ones
            optimizer.step()
            if oddity == "steps of two shapes":
                optimizer.state[weights[0]]["step"].resize_(1)
        return torch.cat(weights).tolist()

    assert exact()(train)() == pytest.approx(train(), rel=1e-5)


def test_a_list_whose_tensors_overlap_is_taken_in_order(device):
    flat = torch.arange(1.0, 7.0, device=device)
    assert are_apart(flat.split(2)) and not are_apart([flat[:3], flat[2:]]) and not are_apart([flat[::2]])
    with exact():
        torch._foreach_mul_([flat, flat], torch.tensor(2.0, device=device))
        torch._foreach_copy_(flat.split(2)[1:], flat.split(2)[:-1])
    assert flat.tolist() == [4, 8] * 3


def test_the_norms_of_a_list_are_those_of_its_tensors(device):
    with exact(seed=0):
        shapes = (), (0, 3), (700,), (8192,), (8193,), (1100, 8200), (9, 5, 3, 3)
        tensors = [torch.randn(shape, device=device) for shape in shapes]
        tensors += [tensors[-1].transpose(1, 3), tensors[2] / 0]
        assert torch.stack(torch._foreach_norm(tensors)).equal(torch.stack([each.norm() for each in tensors]))
        assert torch._foreach_norm(tensors[1:2])[0] == 0


def test_operators_on_lists_are_those_on_tensors():
    with exact():
        ys, zs = [x + 1, x[0] + 2], [x * 3, x[0] * 5]
        pairs = list(zip(ys, zs, strict=True))
        for results, expected in (
            (torch._foreach_div(ys, [3, 7]), [ys[0] / 3, ys[1] / 7]),
            (torch._foreach_add(ys, zs, alpha=0.3), [y.add(z, alpha=0.3) for y, z in pairs]),
            (
                torch._foreach_addcdiv(ys, zs, ys, torch.tensor([2.0, 2.0])),
                [y.addcdiv(z, y, value=2) for y, z in pairs],
            ),
            (torch._foreach_pow(0.9, ys), [0.9**y for y in ys]),
            (torch._foreach_maximum(zs, 1.0), [z.clamp(min=1) for z in zs]),
            (torch._foreach_norm(ys, 1), [y.abs().sum() for y in ys]),
        ):
            assert all(map(torch.equal, results, expected)) and len(results) == 2


def test_activations_norms_and_cross_entropy_have_the_bits_of_a_jobs_layers(cpu):
    logits, gain, bias, labels = (
        3 * torch.randn(5, 1500),
        torch.randn(1500),
        torch.randn(1500),
        torch.arange(5),
    )
    source, out, spare, column = (
        cpu.upload(logits.numpy()),
        *(cpu.zeros((5, 1500)) for _ in range(2)),
        cpu.zeros((5,)),
    )
    curves = {
        Curve.RELU: F.relu,
        Curve.TANH: torch.tanh,
        Curve.LOGISTIC: torch.sigmoid,
        Curve.GELU: F.gelu,
        Curve.EXP: torch.exp,
    }
    with exact():
        cases = [
            (activate(curve, source, out, out.size, 0.0), out, ours(logits)) for curve, ours in curves.items()
        ]
        scales = cpu.upload(gain.numpy()), cpu.upload(bias.numpy())
        launch = normalize(source, *scales, spare, column, out, 5, 1500, 1e-5, tuning=normalize.tunings[1])
        cases.append((launch, out, F.layer_norm(logits, [1500], gain, bias)))
        launch = cross_entropy(source, cpu.upload(labels.numpy().astype(np.int32)), column, None)
        cases.append((launch, column, F.cross_entropy(logits, labels, reduction="none")))
    for launch, result, ours in cases:
        cpu.bind([launch])()
        assert cpu.peek(result).tobytes() == ours.numpy().tobytes()
