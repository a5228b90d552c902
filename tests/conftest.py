from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder beside the checkout that holds real data sets, which may not be redistributed."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the real data sets in {folder}")
    return folder
