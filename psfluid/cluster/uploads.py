"""The copy of its working folder that Ray gives a job, and removes after it."""

import os

_UPLOADS = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's working_dir


def require_lasting(path: str | os.PathLike[str]) -> None:
    """Refuse to put results where they would vanish with the Ray job that this process is part of."""
    if "://" not in os.fspath(path) and _UPLOADS in os.path.realpath(path):
        raise ValueError(
            f"{os.fspath(path)} is in the Ray job's own copy of its working folder, so it would vanish with the job. "
            "Give an absolute path on a disk that the nodes share"
        )
