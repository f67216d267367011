"""Coverage-guided fuzzing: `python -m tests.support.fuzz wire|checkpoint CORPUS_DIR [libFuzzer options]`.

Anything but a clean refusal stops it, and so does an allocation above 64 MB.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mesh", "tests"]):
    from tests.support.samples import TARGETS

if __name__ == "__main__":
    check, samples = TARGETS[sys.argv.pop(1)]
    (corpus := Path(sys.argv[1])).mkdir(exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample{number}").write_bytes(sample)
    atheris.Setup([*sys.argv, "-malloc_limit_mb=64", "-timeout=20", f"-artifact_prefix={corpus}/"], check)
    atheris.Fuzz()
