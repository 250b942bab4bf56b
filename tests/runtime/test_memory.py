"""The memory limit that applies, with cgroup files written by the tests."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from rankbench.errors import TooLargeError
from rankbench.runtime import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and rlimits need Linux")
GB = 10**9


@pytest.fixture
def mount_cgroups(tmp_path, monkeypatch):
    """Return a function that describes a hierarchy as {path: (limit, usage, page cache)} in GB."""
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def write_cgroup_files(version, membership, root, levels):
        controllers, filesystem = ("memory", "cgroup") if version == 1 else ("", "cgroup2")
        (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n0:{controllers}:{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {root} {tmp_path}/fs rw shared:4 - {filesystem} cgroup rw\n"
        )
        for path, (limit, usage, page_cache) in levels.items():
            half = page_cache * GB // 2
            if version == 1:
                files = {
                    "usage_in_bytes": usage * GB,
                    "stat": f"hierarchical_memory_limit {limit * GB if limit else 2**63 - 4096}\n"
                    f"active_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}",
                }
            else:
                files = {
                    "max": limit * GB if limit else "max",
                    "current": usage * GB,
                    "stat": f"anon 1\nactive_file {half}\ninactive_file {half}",
                }
            (directory := tmp_path / "fs" / path).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (directory / f"memory.{name}").write_text(f"{content}\n")

    return write_cgroup_files


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("membership", "root", "levels", "expected"),
    [
        ("/", "/", {".": (4, 3, 2)}, 3),
        ("/docker/abc", "/docker/abc", {".": (4, 1, 0)}, 3),
        ("/slurm/job/step", "/", {"slurm/job": (8, 6, 0), "slurm/job/step": (None, 1, 0)}, 2),
        ("/slurm/job/step", "/", {"slurm/job": (8, 2, 0), "slurm/job/step": (2, 1, 0)}, 1),
        ("/user", "/", {"user": (None, 5, 0), "other": (1, 0, 0)}, 100),
        ("/user", "/", {"user": (500, 5, 0)}, 100),
        ("/", "/", {".": (4, 5, 0)}, -1),
    ],
    ids=["namespace", "subtree", "ancestor", "leaf", "unlimited", "above the host", "exceeded"],
)
def test_smallest_limit_applies(mount_cgroups, version, membership, root, levels, expected):
    mount_cgroups(version, membership, root, levels)
    available, _ = min(memory._measure_limits())
    assert available == expected * GB


def test_error_names_the_limit(mount_cgroups):
    mount_cgroups(2, "/", "/", {".": (4, 1, 0)})
    memory.require_memory(3 * GB, "A model", "Reduce factors.")
    with pytest.raises(TooLargeError, match=r"3\.1 GB .* 3\.0 GB is available under the cgroup"):
        memory.require_memory(3.1 * GB, "A model", "Reduce factors.")


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_ulimit_matches_the_largest_possible_allocation(option):
    script = """if True:
        import mmap
        from rankbench.runtime.memory import _measure_limits, require_memory
        available, _ = min(_measure_limits())
        mmap.mmap(-1, available - 10**7, mmap.MAP_PRIVATE).close()
        try:
            mmap.mmap(-1, available + 10**7, mmap.MAP_PRIVATE)
        except OSError:
            require_memory(available + 10**7, "A model", "")"""
    command = ["bash", "-c", f'ulimit {option} 300000; "$0" -c "$1"', sys.executable, script]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"available under ulimit {option}" in errors
