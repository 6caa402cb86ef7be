"""Fuzz the readers: ``pip install atheris``, then ``python -m tests.fuzz CORPUS [FLAGS]``.

CORPUS is a folder of sample files, which grows. This is not part of the test run.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pcietopo"]):
    import pcietopo
    import pcietopo.api
    from tests.support import use_everything


def read(path, data):
    path.write_bytes(data)
    with contextlib.suppress(pcietopo.InputError):
        use_everything(pcietopo.load(path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: read(Path(folder, "input"), data))
        atheris.Fuzz()
