"""Finding how much memory there is."""

import numpy as np
import pytest

from psfluid.tables import memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "10\n",
    "sys/fs/cgroup/pod/job/memory.stat": "anon 10\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "900\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
}
VERSION_1 = {  # as in a container, which sees its own group at the top
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 5\ntotal_active_file 100\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "groups"), [(VERSION_1, [(600, 1000)]), (VERSION_2, [(600, 1000)]), ({}, [])])
def test_limits_are_the_machines_and_each_groups_without_the_page_cache(tmp_path, files, groups):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (used, total), *found = memory.limits(tmp_path)
    assert 0 < used < total
    assert found == groups


def test_the_tightest_limit_decides(monkeypatch):
    monkeypatch.setattr(memory, "limits", lambda: [(0, 10**6), (600, 1000)])
    memory.require_room(300, "it is large")
    with pytest.raises(MemoryError, match="it is large"):
        memory.require_room(301, "it is large")


def test_a_sized_table_is_zeros_or_is_refused_before_it_is_made():
    assert not memory.claimed("fits", (5_000_000, 2), np.dtype("float32")).any()
    with pytest.raises(MemoryError, match=r"'vast' has 1,099,511,627,776 rows \(262,144.0 GiB\)"):
        memory.claimed("vast", (2**40, 64), np.dtype("float32"))
