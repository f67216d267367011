"""The suite's own setup."""

import subprocess
import sys

from tests.support.daemons import environment
from tests.support.jobs import ROOT


def test_children_take_signals_when_the_suite_is_a_background_job_under_nohup():
    child = "import signal as s; assert s.SIG_IGN not in map(s.getsignal, (s.SIGINT, s.SIGHUP))"
    suite = (
        f"import subprocess, sys, tests.conftest; subprocess.check_call([sys.executable, '-c', {child!r}])"
    )
    command = "sh", "-c", 'nohup "$0" -c "$1" & wait $!', sys.executable, suite
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


_SAMPLES = """
import subprocess, numba, pytest

def test_plain():
    assert sum([1, 2]) == 3

def test_process():
    assert subprocess.call("false") == 0

def test_compiler():
    assert numba.njit(lambda: 1)() == 0

@pytest.mark.parametrize("seed", range(3))
def test_seeds(seed):
    assert seed == 0

@pytest.mark.slow
def test_marked():
    assert False
"""


def test_make_quick_runs_only_what_needs_no_process_or_compiler(tmp_path):
    (tmp_path / "mesh").mkdir()
    (tmp_path / "mesh/test_samples.py").write_text(_SAMPLES)
    command = sys.executable, "-m", "pytest", "-p", "tests.project.quick", "-q"
    env = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed, 2 skipped, 3 deselected" in done.stdout, done.stdout
