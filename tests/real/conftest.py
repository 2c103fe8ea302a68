import os
from pathlib import Path

import pytest


@pytest.fixture
def data():
    folder = Path(os.environ.get("REFINE_DATA_DIR", "unset"))
    if not folder.is_dir():
        pytest.skip("REFINE_DATA_DIR does not name a folder of data sets")
    return folder
