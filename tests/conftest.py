from pathlib import Path

import pytest

from support.programs import fresh
from support.s3 import endpoint  # noqa: F401


@pytest.fixture(scope="session")
def shared():
    """The folder beside the checkout that holds real data sets, which may not be redistributed."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the real data sets in {folder}")
    return folder


@pytest.fixture(autouse=True)
def fresh_programs():
    with fresh():
        yield
