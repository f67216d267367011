"""The public API for named parameters and tensor operations."""

import re

import numpy as np
import pytest

from mesh.kernels.core.backend import download
from mesh.kernels.nn.cross_entropy import cross_entropy
from mesh.views import api
from mesh.views.api import Layout, MeshError, Tensors, define
from tests.support.jobs import MLP, ROOT, noise

F = np.float32


def test_a_layout_knows_names_and_axes():
    layout = Layout(["w", "b", "x"])
    assert (layout.count, layout.index("b"), layout.indices(["x", "w"])) == (3, 1, (2, 0))
    assert layout.value("b", [5, 6, 7]) == 6 and layout.axes({"x": 0}) == (None, None, 0)
    assert layout.jvp(["w", "b"]).axes(primals={"x": 0}, tangents={"b": 1}) == (None, None, 0, None, 1)
    assert layout.jvp(["b", "w"]).names == ("w", "b", "x", "d(b)", "d(w)")
    assert Layout(3).jvp([2]).axes(tangents={2: 0}) == (None, None, None, 0)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda f: f.layout.index("0.wieght"), "unknown parameter '0.wieght'; did you mean '0.weight'"),
        (lambda f: f.grad(["z"]), "unknown parameter 'z'"),
        (lambda f: f.jvp(["x", "0.bias", "x"]), "'x' twice"),
        (lambda f: f.grad(["y"]), "'y' has no derivative"),
        (lambda f: f.jvp(["x"]).layout.axes(tangents={"0.bias": 0}), "'0.bias' has no tangent"),
        (lambda f: Layout(2).index("w"), "positional layout cannot look up the name 'w'"),
        (lambda f: Layout(["w", "w"]), "the name 'w'"),
        (lambda f: f(1, 2), "takes 6 arguments"),
        (lambda f: f(*f.initial().values(), np.ones((2, 8)), [0, 1]), "x has shape (2, 8)"),
        (lambda f: f(*f.initial().values(), np.ones((2, 7)), [0, 3]), "3 is not a whole number from 0 to 2"),
        (lambda f: f.vmap({"x": 0, "y": 0})(*f.initial().values(), np.ones((2, 1, 7)), [[0]]), "one length"),
        (lambda f: define(MLP, [7]).grad(), "a loss"),
    ],
)
def test_mistakes_are_refused_by_name(mistake, words):
    with pytest.raises(MeshError, match=re.escape(words)):
        mistake(define(MLP, [7], loss="cross_entropy"))


def test_vmap_gives_per_example_gradients_and_several_weight_sets(device):
    f, x, y = define(MLP, [7], loss="cross_entropy", device=device), noise(1, 5, 7), np.array([0, 1, 2, 1, 0])
    weights, grad = list(f.initial().values()), f.grad(["2.bias", "0.weight"])
    each = grad.vmap({"x": 0, "y": 0})(*weights, x[:, None], y[:, None])
    everything = f.grad()(*weights, x, y)
    for stacked, whole, place in zip(each, grad(*weights, x, y), (3, 0), strict=True):
        np.testing.assert_allclose(stacked.mean(axis=0), whole, atol=1e-6)
        assert whole.tobytes() == everything[place].tobytes() and (stacked[0] != stacked[1]).any()
    biases = noise(2, 3, 4)
    losses = f.vmap(f.layout.axes({"2.bias": 1}))(*weights[:3], biases, x, y)
    assert losses.tolist() == [f(*weights[:3], bias, x, y) for bias in biases.T]
    jvp = f.jvp(["2.bias"])
    _, slopes = jvp.vmap(jvp.layout.axes(tangents={"2.bias": 0}))(*weights, x, y, np.eye(3))
    np.testing.assert_allclose(slopes, everything[3], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "operands", "model"),
    [
        ("fill", 0, lambda out, s: s),
        ("copy", 1, lambda out, a: a),
        ("add", 2, lambda out, a, b: a + b),
        ("mix", 2, lambda out, a, b, s: (F(1) - s) * a + s * b),
        ("mul", 0, lambda out, s: s * out),
        ("scale", 1, lambda out, a, s: s * a),
        ("scale_add", 2, lambda out, a, b, s: s * a + b),
    ],
)
@pytest.mark.parametrize("box", [(1, 1, 1, 1), (2, 3, 1, 7), (3, 2, 5, 1), (2, 2, 3, 9)])
def test_tensor_operations_change_their_box_alone(name, operands, model, box, device):
    arrays = [noise(i + 1, 4, 5 + i, 7, 11) for i in range(operands + 1)]
    origins = [(1, 0, 2, 1), (0, 3, 1, 2), (1, 4, 0, 0)][: operands + 1]
    scalar = [F(0.3)] * (name not in ("copy", "add"))
    places = [tuple(slice(at, at + n) for at, n in zip(origin, box, strict=True)) for origin in origins]
    wanted = arrays[0].copy()
    wanted[places[0]] = model(*(array[place] for array, place in zip(arrays, places, strict=True)), *scalar)
    getattr(Tensors(device), name)(*arrays, *scalar, box=box, origins=origins)
    assert arrays[0].tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("box", "origin"),
    [((1, 0, 1, 1), (0, 0, 0, 0)), ((1, 1, 1, 2), (0, 0, 0, 1)), ((1, 1, 1, 1), (0, -1, 0, 0))],
)
def test_an_empty_or_stray_box_is_refused(box, origin):
    with pytest.raises(MeshError, match="box"):
        Tensors().fill(np.zeros((2, 2, 2, 2), F), 1, box=box, origins=[origin])


@pytest.mark.parametrize("size", [1, 7, 8193, 100_003])
def test_statistics(size, device):
    x = noise(1, size) + F(100)
    ours, exact = Tensors(device).statistics(x), x.astype(float)
    assert (ours["min"], ours["max"]) == (x.min(), x.max()) and ours == Tensors().statistics(x)
    wanted = exact.mean(), exact.std(), np.linalg.norm(exact)
    assert (ours["mean"], ours["std"], ours["norm"]) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("bound", [4.0, 1e4])
def test_cross_entropy_at_the_reference_shape(bound, device):
    rows, width = 6144, 12288
    logits = np.random.default_rng(1).random((rows, width), F) * F(2 * bound) - F(bound)
    labels, tensors, exact = np.arange(rows) * 7 % width, Tensors(device), 0.0
    loss, gradient = tensors.cross_entropy_grad(logits, labels)
    for start in range(0, rows, 512):
        x, place = logits[start : start + 512].astype(float), (np.arange(512), labels[start : start + 512])
        x -= x.max(axis=1, keepdims=True)
        shares = np.exp(np.maximum(x, -200))
        total = shares.sum(axis=1, keepdims=True)
        exact += (np.log(total[:, 0]) - x[place]).sum() / rows
        shares[place] -= total[:, 0]
        assert np.abs(gradient[start : start + 512] * rows - shares / total).max() < 1e-6
    assert abs(loss - exact) <= 1e-6 * exact and loss == tensors.cross_entropy(logits, labels)


@pytest.mark.gpu
def test_cross_entropy_past_four_gibibytes(cuda, cpu):
    rows, width, last = 90_000, 12288, noise(1, 1, 12288, bound=9)
    logits, losses, alone = cuda.zeros((rows, width)), cuda.zeros((rows,)), cpu.zeros((1,))
    cuda.write(logits[rows - 1], last)
    cuda.bind([cross_entropy(logits, cuda.zeros((rows,), np.int32), losses, logits)])()
    cpu.bind([cross_entropy(row := cpu.upload(last), cpu.zeros((1,), np.int32), alone, row)])()
    assert download(cuda, losses)[-1] == download(cpu, alone)[0]
    assert download(cuda, logits[rows - 1]).tobytes() == last.tobytes()


def test_a_label_out_of_range_is_an_error_and_the_kernel_stays_in_bounds(backend):
    with pytest.raises(MeshError, match=r"row 1.*3 is not a whole number from 0 to 2"):
        Tensors().cross_entropy(np.zeros((2, 3)), [0, 3])
    logits, losses = backend.zeros((3, 3)), backend.zeros((3,))
    backend.bind(
        [cross_entropy(logits, backend.upload(np.array([2**30, 1, -(2**30)], np.int32)), losses, logits)]
    )()
    assert np.isnan(download(backend, losses)).tolist() == [True, False, True]


def test_the_public_names_are_documented_and_the_examples_run():
    page = (ROOT / "docs/api.md").read_text()
    classes = api.Function, api.Sampler, api.Tensors
    methods = {name for kind in classes for name in vars(kind) if not name.startswith("_")}
    assert not [name for name in (*api.__all__, *methods) if f"`{name}" not in page]
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
