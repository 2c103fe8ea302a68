import pytest

from tests.tools import players


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return players.caller(tmp_path_factory.mktemp("caller"))
