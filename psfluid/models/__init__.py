"""Ready models, and all that turns logs into a saved one and a saved one into scores."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psfluid.models.model import Model


def load_model(directory: str | os.PathLike[str]) -> "Model":
    """The model that `psfluid train` saved, to predict, evaluate and export with. Its tables are memory-mapped."""
    from psfluid.models.model import Model

    return Model.load(directory)
