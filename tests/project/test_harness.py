"""The suite's own setup."""

import subprocess
import sys

from tests.support.jobs import ROOT


def test_children_take_signals_when_the_suite_is_a_background_job_under_nohup():
    child = "import signal as s; assert s.SIG_IGN not in map(s.getsignal, (s.SIGINT, s.SIGHUP))"
    suite = (
        f"import subprocess, sys, tests.conftest; subprocess.check_call([sys.executable, '-c', {child!r}])"
    )
    command = "sh", "-c", 'nohup "$0" -c "$1" & wait $!', sys.executable, suite
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
