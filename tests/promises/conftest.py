import tarfile

import pytest

from tests import forking
from tests.promises.release import ARCHIVE


@pytest.fixture(scope="package")
def warm():
    return forking.shared()


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    """What `release.py` stored. Tests work on copies."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder
