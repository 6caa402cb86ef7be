import itertools

import pytest

import pcietopo
from fixtures.builder import rig


@pytest.fixture
def new_path(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"input{next(numbers)}"


@pytest.fixture
def tree(new_path):
    """Write a machine as sysfs, and return the folder."""
    return lambda *parts, **options: rig(*parts, **options).write(new_path())


@pytest.fixture
def machine(tree):
    """Write a machine as sysfs, and read it back."""
    return lambda *parts, assume=None, **options: pcietopo.load(
        tree(*parts, **options), assume=assume
    )


@pytest.fixture
def saved(new_path):
    """Put text or bytes in a file."""

    def save(content):
        path = new_path()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
