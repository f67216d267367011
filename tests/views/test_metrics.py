"""Metrics against scikit-learn's, and class weights against PyTorch's."""

import numpy as np
import pytest

from mesh.errors import BadValue
from mesh.kernels.common.counter import shuffled_range
from mesh.views.inference.metrics import measure, probabilities
from mesh.views.programs import load_program
from mesh.views.spec.features import Features
from tests.support.emulator import EmulatedBackend
from tests.support.jobs import MLP, noise, train_alone, undisturbed, write_job

CLASSIFIER = Features((1,), is_classifier=True)
SKEWED = np.minimum(np.arange(130) % 9, 2)


def measured(outputs, targets, features, loss):
    def evaluate(pairs):
        pairs += [(outputs[:7], targets[:7]), (outputs[7:], targets[7:])]
        return {}

    return measure(evaluate, features, loss)


@pytest.mark.needs("sklearn")
@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_of_classes_are_scikit_learns(classes, seed):
    from scipy.special import softmax
    from sklearn import metrics

    random = np.random.default_rng(seed)
    truth = random.integers(classes, size=90)
    # Examples repeat, so that there are ties.
    logits = (random.normal(size=(30, classes)) * 4).astype(np.float32)[random.integers(30, size=90)]
    chances, guesses = softmax(logits.astype(float), axis=1), logits.argmax(axis=1)
    np.testing.assert_allclose(probabilities(logits, CLASSIFIER, "cross_entropy"), chances, rtol=1e-13)
    figures = measured(logits, truth, CLASSIFIER, "cross_entropy")
    assert figures["confusion"] == metrics.confusion_matrix(truth, guesses).tolist()
    expected = [
        metrics.accuracy_score(truth, guesses),
        metrics.roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        metrics.f1_score(truth, guesses, average="binary" if classes == 2 else "macro"),
    ]
    assert [figures[name] for name in ("accuracy", "auc", "f1")] == pytest.approx(expected, abs=1e-14)
    if classes == 2:
        one = logits[:, 1:].astype(float) - logits[:, :1], chances[:, 1:]
        for outputs, loss in zip(one, ("bce_with_logits", "bce"), strict=True):
            assert measured(outputs, truth.astype(np.float32), Features((1,)), loss) == figures


@pytest.mark.needs("sklearn")
def test_errors_are_scikit_learns_in_the_targets_own_units():
    from sklearn import metrics

    features = Features((1,), labels=("a", "b"), target_mean=(5.0, -1.0), target_deviation=(1000.0, 0.5))
    outputs, targets = noise(1, 40, 2), noise(2, 40, 2)
    figures, pair = measured(outputs, targets, features, "mse"), [x * [1000, 0.5] for x in (targets, outputs)]
    for name, theirs in (("mae", metrics.mean_absolute_error), ("rmse", metrics.root_mean_squared_error)):
        assert figures[name] == pytest.approx(theirs(*pair), rel=1e-13)
        assert figures["targets"]["b"][name] == pytest.approx(theirs(*pair, multioutput="raw_values")[1])


def test_outputs_that_are_not_finite_give_no_metric():
    logits = noise(1, 9, 2)
    logits[3, 0] = np.nan
    assert np.isnan(list(measured(logits, np.arange(9) % 2, CLASSIFIER, "cross_entropy").values())).all()


def weighted_job(folder, weights):
    model = {"loss": "cross_entropy", "layers": MLP, "class_weights": weights}
    return write_job(folder, y=SKEWED, model=model, optimizer={"type": "sgd", "lr": 0.5})


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("given", "weights"), [("balanced", 130 / 3 / np.bincount(SKEWED)), ({"0": 5, "2": 0.25}, [5, 1, 0.25])]
)
def test_class_weights_give_pytorchs_whole_batch(tmp_path, device, given, weights):
    import torch

    from tests.support.twin import forward

    job = weighted_job(tmp_path, given)
    start = train_alone(job, 0, device=device).program
    twin = {
        name: torch.tensor(value).double().requires_grad_() for name, value in start.serving.weights().items()
    }
    order, losses = shuffled_range(start.schedule.shuffle_key(0), 0, 130, 130), []
    optimizer = torch.optim.SGD(twin.values(), 0.5)
    for rows in np.split(order, range(32, 130, 32)):
        optimizer.zero_grad()
        logits, labels = (
            forward(MLP, twin, torch.tensor(noise(1, 130, 7)[rows]).double()),
            torch.tensor(SKEWED[rows]),
        )
        (loss := torch.nn.functional.cross_entropy(logits, labels, torch.tensor(weights).double())).backward()
        optimizer.step()
        losses.append(loss.item())
    replica = train_alone(job, 5, device=device)
    np.testing.assert_allclose(replica.losses(5), losses, rtol=1e-5)
    for name, value in replica.program.serving.weights().items():
        np.testing.assert_allclose(value, twin[name].detach(), atol=1e-5)


def test_class_weights_have_the_same_bits_on_every_path(tmp_path, device):
    replica = train_alone(job := weighted_job(tmp_path, "balanced"), 0, device=device)
    for _ in range(7):
        replica.apply({})
    assert (
        replica.snapshot().digest.hex()
        == undisturbed(job, 7)
        == "d489dbc9bbe053dcddbe4721767c69a6627ca577b3f2bc6d891a6465aa9fef0d"
    )
    for given, cause in (({"3": 2}, "names no class: '3'"), ({"1": 2, '"1.0"': 3}, "names a class twice")):
        with pytest.raises(BadValue, match=cause):
            load_program(weighted_job(tmp_path, given), device)


def test_the_cuda_source_of_class_weights_gives_the_products():
    from mesh.kernels.nn.class_weights import weigh_classes

    arrays = SKEWED.astype(np.int32), noise(1, 3), noise(2, 130), noise(3, 130, 3)
    expected, backend = (
        (arrays[2] * arrays[1][SKEWED], arrays[3] * arrays[1][SKEWED, None]),
        EmulatedBackend(),
    )
    backend.bind([weigh_classes(*map(backend.share, arrays), 130, 3, 3)])()
    assert [array.tobytes() for array in arrays[2:]] == [array.tobytes() for array in expected]
