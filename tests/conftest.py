import functools
import gc
import importlib.util
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from mesh.kernels import DeviceError
from mesh.kernels.devices import open_backend
from tests.support.jobs import FASHION, write_job

# Compiling kernels and simulating clusters spend much of their time in the collector.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Children inherit a signal that is ignored, but not a handler. Tests send both of these to theirs, and a
# shell's background job ignores the first, as nohup does the second.
for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, handler)

_backend = functools.cache(open_backend)


@functools.cache
def _why_no_gpu():
    try:
        _backend("cuda")
    except DeviceError as error:
        return str(error)
    return ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())
    if item.get_closest_marker("no_gpu") and not _why_no_gpu():
        pytest.skip("this machine has a usable GPU")
    if item.get_closest_marker("fashion") and not FASHION.is_dir():
        pytest.skip("needs Fashion-MNIST: apt-get install dataset-fashion-mnist")
    if item.get_closest_marker("slow") and not os.environ.get("MESH_TEST_SLOW"):
        pytest.skip("takes minutes; set MESH_TEST_SLOW=1")
    for name in (mark.args[0] for mark in item.iter_markers("needs")):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs the package {name}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def backend(device):
    return _backend(device)


@pytest.fixture
def cpu():
    return _backend("cpu")


@pytest.fixture
def cuda():
    return _backend("cuda")


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path / "job")


@pytest.fixture(params=["cubic", "network"])
def any_job(request):
    return None if request.param == "cubic" else request.getfixturevalue("job")


@pytest.fixture
def make_group(tmp_path):
    """Makes groups of real daemons, and kills what is left of them afterwards."""
    from tests.support.daemons import Group

    groups = []

    def make(*arguments, **options):
        groups.append(Group(tmp_path / f"group{len(groups)}", *arguments, **options))
        return groups[-1]

    yield make
    for group in groups:
        group.close()


@pytest.fixture
def make_fleet(tmp_path):
    """As `make_group`, for peers that need PyTorch."""
    from tests.support.fleet import Fleet

    fleets = []

    def make(*arguments, **options):
        fleets.append(Fleet(tmp_path / f"fleet{len(fleets)}", *arguments, **options))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()
