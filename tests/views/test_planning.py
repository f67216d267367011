"""What planning saves, which no bits would show: fusion, stages and whole steps. And shared weights."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

from mesh.kernels.core.backend import download
from mesh.kernels.nn.activations import activate, derivative
from mesh.kernels.nn.columns import Batch
from mesh.views.api import define
from mesh.views.engine.plan import Arena, Plan
from mesh.views.engine.tape import Edge, Tape
from mesh.views.layers import LAYERS
from mesh.views.layers.dense import Dense, project
from mesh.views.programs import load_program
from tests.support.jobs import ROOT, WIDE, noise, train_alone, undisturbed, write_job


@pytest.fixture
def calls(cpu, monkeypatch):
    """The launches of each bound call, as it runs."""
    ran, honest = [], type(cpu).bind

    def bind(self, launches):
        run = honest(self, launches)
        return lambda: (ran.append(launches), run())

    monkeypatch.setattr(type(cpu), "bind", bind)
    return ran


def test_a_relu_and_its_derivative_join_their_products(job, calls):
    program = load_program(job, "cpu")
    program.compute(0, (0, 1), np.empty(program.width, np.float32))
    (launches,) = calls
    assert not any(launch.kernel in (activate, derivative) for launch in launches)
    assert any(launch.arguments.get("rectify") for launch in launches)
    assert any(launch.arguments.get("gate") for launch in launches)


def test_a_lone_peers_step_is_one_call(job, calls):
    assert train_alone(job, 3).step == len(calls) == 3


def test_another_number_of_shards_is_planned_anew(job, tmp_path):
    assert undisturbed(job, 6, shards=3) == undisturbed(write_job(tmp_path / "three", shards=3), 6)


def test_the_end_of_a_large_gradient_is_handed_on_before_the_pass_ends(tmp_path):
    layers = [*WIDE[:2], {"type": "dense", "units": 30}, *WIDE[1:]]
    program = load_program(write_job(tmp_path, layers), "cpu")
    whole, staged = np.full((2, program.width), np.nan, np.float32)
    program.compute(0, (0, 1), whole)
    seen = []
    program.compute(0, (0, 1), staged, lambda start: seen.append((start, staged.copy())))
    start, early = seen[0]
    assert start and np.isnan(early[:start]).any() and early[start:].tobytes() == whole[start:].tobytes()
    assert staged.tobytes() == whole.tobytes()


def test_the_layer_in_the_docs_works_as_written(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layers.md").read_text(), re.S)
    exec(code, names := {"__name__": __name__})
    monkeypatch.setitem(LAYERS, "gain", names["Gain"])
    x, y, layers = noise(1, 2, 4), noise(2, 2, 4), [{"type": "gain", "by": 3}]
    assert (define(layers, (4,))(x) == 3 * x).all()
    (gradient,) = define(layers, (4,), loss="mse").grad(["x"])(x, y)
    np.testing.assert_allclose(gradient, 6 * (3 * x - y) / 8, rtol=1e-5, equal_nan=False)


@dataclass(frozen=True, kw_only=True)
class Twice(Dense):
    def forward(self, tape, x):
        once = project(tape, x, *self.weight_and_bias(tape))
        return project(tape, once, *self.weight_and_bias(tape))


def test_a_weight_that_is_used_twice_gets_both_gradients(monkeypatch):
    monkeypatch.setitem(LAYERS, "twice", Twice)
    tied = define([{"type": "twice", "units": 4}], (4,), loss="mse")
    apart = define([{"type": "dense", "units": 4}] * 2, (4,), loss="mse")
    w, b, x, y = noise(1, 4, 4), noise(2, 4), noise(3, 9, 4), noise(4, 9, 4)
    dw, db = tied.grad(["0.weight", "0.bias"])(w, b, x, y)
    dw0, db0, dw1, db1 = apart.grad(["0.weight", "0.bias", "1.weight", "1.bias"])(w, b, w, b, x, y)
    np.testing.assert_allclose(dw, dw0 + dw1, rtol=1e-5, atol=1e-7, equal_nan=False)
    np.testing.assert_allclose(db, db0 + db1, rtol=1e-5, atol=1e-7, equal_nan=False)


def test_gradients_of_a_shared_weight_add_though_they_come_in_unequal_pieces(cpu):
    plan = Plan(Arena(cpu))
    tape = Tape(plan, None, None, Batch(None, 2, 1), True, ["w"])
    parts = [noise(key, 2, pieces, 5) for key, pieces in ((1, 1), (2, 2))]
    weight = tape.source("w", cpu.zeros((5,)))
    edges = [Edge(weight, None, lambda _, part=part: cpu.upload(part)) for part in parts]
    ((_, total),) = tape.gradients(tape.result(weight.data, *edges), weight.data)
    plan.keep(total)
    plan.bind()()
    assert download(cpu, total).tobytes() == (parts[0][:, 0] + (parts[1][:, 0] + parts[1][:, 1])).tobytes()
