"""Files on HDFS, through the `hadoop fs` command."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class HDFSClient:
    """A command that fails raises OSError with Hadoop's message. Hadoop does its own retrying."""

    def __init__(self, hadoop_home: str, configs: Mapping[str, str]) -> None:
        self.pre_commands = [f"{hadoop_home}/bin/hadoop", "fs", *(f"-D{key}={value}" for key, value in configs.items())]

    def is_exist(self, hdfs_path: str) -> bool:
        return self._test("-e", hdfs_path)

    def is_dir(self, hdfs_path: str) -> bool:
        return self._test("-d", hdfs_path)

    def is_file(self, hdfs_path: str) -> bool:
        return self._test("-f", hdfs_path)

    def cat(self, hdfs_path: str) -> str:
        """The file's text, or "" if there is no such file."""
        return self._run("-cat", hdfs_path).strip() if self.is_file(hdfs_path) else ""

    def ls(self, hdfs_path: str) -> list[str]:
        """The paths in a folder, or none if it does not exist."""
        return [row[7] for row in self._listing("-ls", hdfs_path)]

    def lsr(self, hdfs_path: str, excludes: Any = ()) -> list[str]:
        """The paths of all files below a folder."""
        return [row[7] for row in self._listing("-lsr", hdfs_path) if row[0][0] != "d" and row[7] not in excludes]

    def makedirs(self, hdfs_path: str) -> bool:
        self._run("-mkdir", "-p", hdfs_path)
        return True

    def delete(self, hdfs_path: str) -> bool:
        self._run("-rm", "-r", "-f", hdfs_path)
        return True

    def rename(self, hdfs_src_path: str, hdfs_dst_path: str, overwrite: bool = False) -> bool:
        if overwrite and self.is_exist(hdfs_src_path):
            self.delete(hdfs_dst_path)
        self._run("-mv", hdfs_src_path, hdfs_dst_path)
        return True

    def upload(
        self, hdfs_path: str, local_path: str, multi_processes: int = 5, overwrite: bool = False, retry_times: int = 5
    ) -> bool:
        """Copy a file, or all that a folder holds, into the folder `hdfs_path`."""
        self.makedirs(hdfs_path)
        if sources := sorted(Path(local_path).iterdir()) if os.path.isdir(local_path) else [local_path]:
            self._run("-put", *["-f"] * overwrite, *map(str, sources), hdfs_path)
        return True

    def upload_dir(self, dest_dir: str, local_dir: str, overwrite: bool = False) -> bool:
        """Copy a folder itself into `dest_dir`."""
        return self.upload(f"{dest_dir}/{Path(local_dir).name}", local_dir, overwrite=overwrite)

    def download(
        self, hdfs_path: str, local_path: str, multi_processes: int = 5, overwrite: bool = False, retry_times: int = 5
    ) -> list[str]:
        """Copy a file, or all that a folder holds, into the folder `local_path`, and return the copies' paths."""
        os.makedirs(local_path, exist_ok=True)
        if sources := self.ls(hdfs_path) if self.is_dir(hdfs_path) else [hdfs_path]:
            self._run("-get", *["-f"] * overwrite, *sources, local_path)
        return [os.path.join(local_path, os.path.basename(source)) for source in sources]

    def _listing(self, command: str, path: str) -> list[list[str]]:
        lines = self._run(command, path).splitlines() if self.is_exist(path) else []
        return [row for line in lines if len(row := line.split(maxsplit=7)) == 8]

    def _test(self, flag: str, path: str) -> bool:
        return not subprocess.run([*self.pre_commands, "-test", flag, path], check=False).returncode

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([*self.pre_commands, *arguments], capture_output=True, text=True, check=False)
        if done.returncode:
            raise OSError(f"hadoop fs {' '.join(arguments)} failed: {done.stderr.strip()}")
        return done.stdout
