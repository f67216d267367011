"""The pytest plugin behind `make quick`. It needs no list of tests, so a new test finds its own side.

- A test is skipped at the moment when it starts a process or calls on Numba's compiler, cached or not.
- A test is left out if it asks for daemons, or if a marker says that it needs hardware, data or a package.
- All of tests/pytorch/ is left out, since it needs a package.
- Of a test in tests/mesh/, where the simulations are, only the first case runs.
"""

import sys

import pytest
from numba.core import event

_MARKERS = ("gpu", "no_gpu", "fashion", "slow", "needs")
_SPAWNS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
_in_test = False


def _leave(because):
    if _in_test:
        pytest.skip(f"not quick: it {because}")


class _Compiler(event.Listener):
    def on_start(self, _event):
        _leave("compiles")

    def on_end(self, _event):
        pass


def pytest_configure():
    sys.addaudithook(lambda name, _: name in _SPAWNS and _leave("starts a process"))
    event.register("numba:compiler_lock", _Compiler())


def pytest_ignore_collect(collection_path):
    return collection_path.parts[-2:] == ("tests", "pytorch") or None


def _is_left_out(item):
    is_later_case = hasattr(item, "callspec") and any(item.callspec.indices.values())
    needs_more = "make_group" in item.fixturenames or any(map(item.get_closest_marker, _MARKERS))
    return needs_more or (item.path.parent.name == "mesh" and is_later_case)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
    items[:] = [item for item in items if not _is_left_out(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    global _in_test
    _in_test = True
    try:
        return (yield)
    finally:
        _in_test = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from pytest_runtest_setup())
