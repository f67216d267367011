"""Each layer and loss against PyTorch in float64, and to the bit on every backend and instruction set."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from mesh.errors import BadValue
from mesh.views.api import define
from mesh.views.layers import LAYERS
from tests.support.cases import CASES, UNTWINNED, Trial, layer
from tests.support.daemons import environment
from tests.support.emulator import EmulatedBackend
from tests.support.jobs import ROOT

# A change to one means a new version of the numerics.
DIGESTS = json.loads((ROOT / "tests/digests.json").read_text())


# Of the largest value. TF32 rounds each factor by up to 5e-4.
ERRORS = {"fp32": 2e-5, "fixed16": 5e-4}


def assert_near(ours, exact, case, floor=0.0):
    exact = exact.detach().numpy()
    assert ours.shape == exact.shape and ours.dtype == np.float32
    assert np.abs(ours - exact).max() <= ERRORS[case.precision] * np.abs(exact).max() + floor


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_derivatives_follow_pytorch(name):
    import torch
    from torch.autograd import forward_ad

    from tests.support import twin

    case, trial = CASES[name], Trial(CASES[name])

    def run(prepare):
        values = {
            key: prepare(key, torch.tensor(a).double()) for key, a in (trial.weights | {"x": trial.x}).items()
        }
        output = twin.forward(case.layers, values, values["x"], case.training)
        return values, output, twin.LOSSES[case.loss](output, torch.tensor(trial.y).double())

    values, output, loss = run(lambda key, value: value.requires_grad_(key in trial.wrt))
    assert_near(trial.output, output, case)
    assert_near(trial.loss, loss, case)
    exact = torch.autograd.grad(loss, [values[key] for key in trial.wrt])
    for ours, gradient in zip(trial.gradients, exact, strict=True):
        assert_near(ours, gradient, case, floor=1e-8)
    tangents = {key: torch.tensor(t).double() for key, t in zip(trial.wrt, trial.tangents, strict=True)}
    with forward_ad.dual_level():
        _, output, _ = run(
            lambda key, value: forward_ad.make_dual(value, tangents[key]) if key in tangents else value
        )
        assert_near(trial.output_tangent, forward_ad.unpack_dual(output).tangent, case)


@pytest.mark.parametrize("name", CASES | UNTWINNED)
def test_every_backend_gives_the_recorded_bytes_and_jvp_agrees_with_grad(name, device):
    trial = Trial(case := (CASES | UNTWINNED)[name], device)
    terms = np.concatenate(
        [(g.astype(float) * t).ravel() for g, t in zip(trial.gradients, trial.tangents, strict=True)]
    )
    assert abs(trial.loss_tangent - terms.sum()) <= ERRORS[case.precision] / 2 * np.abs(terms).sum()
    assert trial.digest() == DIGESTS[name]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("cpu_name", "features"),
    [("haswell", "+avx,+avx2,+fma"), pytest.param("generic", "", marks=pytest.mark.slow)],
)
def test_the_bytes_hold_on_older_instruction_sets(cpu_name, features):
    limits = environment(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features)
    probe = "import gc; gc.disable(); from mesh.kernels.common import tile; from tests.support import cases"
    command = sys.executable, "-c", f"{probe}; print(tile.LANES); cases.main()"
    lanes, digests = subprocess.check_output(command, env=limits, text=True).split("\n", 1)
    assert int(lanes) == (8 if features else 4) and json.loads(digests) == DIGESTS


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if re.search("fixed16|attention|gpt|norm 7", name)])
def test_the_cuda_source_gives_the_recorded_bytes_in_an_emulator(name, monkeypatch):
    monkeypatch.setattr("mesh.views.functional.functions.open_backend", lambda _: EmulatedBackend())
    assert Trial(CASES[name]).digest() == DIGESTS[name]


def test_the_cases_and_the_docs_have_every_layer():
    assert {table["type"] for case in CASES.values() for table in case.layers} >= set(LAYERS)
    page = (ROOT / "docs/layers.md").read_text()
    assert not [kind for kind in LAYERS if f"`{kind}`" not in page]


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_dropout_drops_its_share_and_scales_the_rest(p, device):
    layers, x = [layer("dropout", p=p)], np.ones((64, 1000))
    first, other = (define(layers, [1000], training=True, seed=seed, device=device)(x) for seed in (1, 2))
    assert set(np.unique(first)) <= {0, np.float32(1 / (1 - p or 1))} and abs((first == 0).mean() - p) < 0.01
    for a, b in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(((a == 0) & (b == 0)).mean() - p * p) < 0.01


@pytest.mark.parametrize(("keys", "bound"), [({}, (6 / 500) ** 0.5), ({"init": "he"}, (6 / 200) ** 0.5)])
def test_weights_start_as_xaviers_and_before_a_rectifier_as_hes(keys, bound):
    layers = [layer("dense", units=300, **keys), layer("dense", units=50), layer("batch_norm"), layer("relu")]
    weights = define(layers, [200]).initial()
    for name, limit in (("0.weight", bound), ("1.weight", (6 / 300) ** 0.5)):
        assert np.abs(weights[name]).max() == pytest.approx(limit, rel=1e-3)
        assert weights[name].std() == pytest.approx(limit / 3**0.5, rel=0.02)


@pytest.mark.parametrize(
    ("layers", "shape", "words"),
    [
        ([layer("conv", filters=2)], [9], "layers[0] (conv)|(height, width, channels)|(9,)"),
        ([layer("dense", units=2)], [4, 4, 3], "layers[0] (dense)|(48,)|(4, 4, 3)"),
        ([layer("dense", units=2), layer("add", from_="input")], [3], "layers[1] (add)|(2,)|(3,)"),
        ([layer("max_pool"), layer("cat", from_="input")], [4, 4, 1], "layers[1] (cat)|(2, 2, 1)|(4, 4, 1)"),
        (
            [layer("relu", name="first"), layer("add", from_="frist")],
            [3],
            "layers[1].from|did you mean 'first'",
        ),
        ([layer("add", from_=1), layer("relu")], [3], "no earlier layer"),
        ([layer("add")], [3], "layers[0].from is missing"),
        ([layer("max_pool", kernel=5)], [4, 9, 1], "(5, 5)|(4, 9, 1)"),
        ([layer("lanczos", scale=3)], [4, 4, 1], "power of two"),
        ([layer("lanczos", scale=0.5)], [5, 4, 1], "(5, 4, 1)|(2.5, 2.0, 1)"),
        ([layer("reshape", shape=[5, -1])], [12], "(12,)|(5, -1)"),
        ([layer("attention", heads=5)], [4, 12], "(4, 12)|5 heads"),
        ([layer("relu"), layer("embedding", dim=2)], [3], "first layer"),
        ([layer("repeat", times=2, layers=[layer("max_pool")])], [3, 3, 1], "layers[0].layers[0]|(1, 1, 1)"),
        (
            [layer("repeat", times=4000, layers=[layer("repeat", times=4000, layers=[layer("relu")])])],
            [1],
            "at most",
        ),
        ([layer("relu", name="a"), layer("relu", name="a")], [3], "'a' is taken"),
        ([layer("relu", slope=0.1)], [3], "unknown key|slope"),
    ],
)
def test_a_misfit_names_the_layer_and_both_shapes(layers, shape, words):
    with pytest.raises(BadValue) as failure:
        define(layers, shape)
    assert all(word in str(failure.value) for word in words.split("|")), failure.value
