"""The convolutional examples: their quality, and the same bits on any peers and through a kill."""

import shutil
import subprocess
import sys

import pytest

from tests.support.daemons import environment, run
from tests.support.jobs import EXAMPLES

pytestmark = pytest.mark.fashion
STEPS = 40
# An H100 gave these as well. A change to one means a new NUMERICS_VERSION.
DIGESTS = {"fashion_cnn": "adb1570308d68778", "denoiser": "ba403f0a5c9bcdfe"}


def denoiser(folder, *arguments):
    command = [sys.executable, EXAMPLES / "denoiser.py", "--folder", folder, *arguments]
    subprocess.run(command, check=True, env=environment())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in DIGESTS:
        shutil.copy(EXAMPLES / f"{name}.toml", folder)
    denoiser(folder, "prepare")
    return folder


@pytest.mark.parametrize("name", DIGESTS)
@pytest.mark.parametrize(
    "devices",
    [
        "cpu",
        pytest.param("cpu,cpu", marks=pytest.mark.slow),
        "cpu,cpu,cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_short_runs(folder, name, devices):
    result = run(
        folder / f"{name}.toml", "--steps", STEPS, "--device", devices, "--peers", devices.count(",") + 1
    )
    assert result["digest"][:16] == DIGESTS[name]


@pytest.mark.parametrize("name", ["denoiser", pytest.param("fashion_cnn", marks=pytest.mark.slow)])
def test_a_kill_and_a_rejoin(folder, name, make_group, device):
    group = make_group(2, folder / f"{name}.toml", on_loss="cover", timeout=1, device=device)
    group[0].init(steps=STEPS, paused=True)
    group[0].resume(until=10)
    group.until(1, lambda status: status["step"] == 10)
    group.kill(0)
    group[1].resume(until=25)
    assert group.until(1, lambda status: status["step"] == 25)["covering"] == [0]
    shutil.rmtree(group.state(0))
    group.start(0)
    group.until(0, lambda status: status["step"] == 25)
    group[1].resume()
    assert group.agree("finished")["digest"][:16] == DIGESTS[name]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_short_run_of_the_resnet_on_a_folder_of_pictures(tmp_path, device):
    job = shutil.copy(EXAMPLES / "fashion_resnet.toml", tmp_path)
    command = sys.executable, EXAMPLES / "fashion_pictures.py", tmp_path / "fashion", "1000"
    subprocess.run(command, check=True, env=environment())
    result = run(job, "--steps", STEPS, "--device", device, "--peers", 1)
    assert result["digest"][:16] == "b9774de1182c3e9d"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_classifier_reaches_91_percent(device):
    result = run(EXAMPLES / "fashion_cnn.toml", "--device", device, "--peers", 1)
    assert result["test_accuracy"] >= 0.91 and result["digest"][:16] == "c0c679d3a3752bea"


@pytest.mark.slow
@pytest.mark.needs("PIL")
def test_the_denoiser_removes_noise_and_draws_it(folder, tmp_path):
    from PIL import Image

    # The noise alone has a mean square of 1 / 12.
    assert run(folder / "denoiser.toml", "--steps", 150, "--out", tmp_path)["test_loss"] < 1 / 12 / 4
    denoiser(folder, "picture", tmp_path, tmp_path / "picture.png")
    assert Image.open(tmp_path / "picture.png").size == (12 * 84, 3 * 84)
