"""Memory checks, against made-up cgroups, Slurm jobs and accelerators."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from optisim import OptisimError, devices, memory
from optisim.memory import available_bytes, require_memory

GB, MIB = 10**9, 2**20
HOST, OWN = 100 * GB, 100 * MIB


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=OWN))


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def cgroup(request, tmp_path):
    """Puts this process in /job/task, and returns a function that sets one level's files."""
    v1 = request.param == 1

    def set_level(level, limit, used, cached=0, pids=(), mounted="/"):
        mount = tmp_path / "fs"
        (tmp_path / "cgroup").write_text("5:cpu:/other\n4:memory:/job/task\n0::/\n" if v1 else "0::/job/task\n")
        system = "cgroup cgroup rw,memory" if v1 else "cgroup2 cgroup2 rw,nsdelegate"
        (tmp_path / "mountinfo").write_text(
            f"20 1 8:1 / / rw - ext4 /dev/sda rw\n40 36 0:36 {mounted} {mount} rw,relatime shared:9 - {system}\n"
        )
        prefix = "total_" if v1 else ""
        files = {
            "memory.limit_in_bytes" if v1 else "memory.max": limit or (2**63 - 4096 if v1 else "max"),
            "memory.usage_in_bytes" if v1 else "memory.current": used,
            "memory.stat": f"shmem {GB}\n{prefix}active_file {cached // 2}\n{prefix}inactive_file {cached // 2}",
            "cgroup.procs": "\n".join(map(str, pids)),
        }
        (mount / level).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (mount / level / name).write_text(f"{content}\n")

    return set_level


def test_without_limits_the_host_counts():
    assert available_bytes() == HOST
    require_memory(HOST, "it", "shrink it")
    with pytest.raises(OptisimError, match=r"^it needs about 101.0 GB of memory and 100.0 GB is free: shrink it$"):
        require_memory(101 * GB, "it", "shrink it")


def test_the_tightest_cgroup_above_the_process_counts(cgroup):
    cgroup("job/task", None, GB)
    cgroup("other", GB, GB)
    assert available_bytes() == HOST
    cgroup("job/task", 8 * GB, GB)
    assert available_bytes() == 7 * GB
    cgroup("job", 10 * GB, 6 * GB)
    assert available_bytes() == 4 * GB
    with pytest.raises(OptisimError, match=r"4\.0 GB is free under the cgroup's limit"):
        require_memory(5 * GB, "it", "shrink it")
    cgroup("job", 10 * GB, 11 * GB)
    assert available_bytes() == 0


def test_page_cache_is_not_counted_as_used(cgroup):
    cgroup("job", 8 * GB, 8 * GB, cached=6 * GB)
    assert available_bytes() == 6 * GB


def test_a_container_sees_its_own_cgroup_at_the_mount(cgroup):
    cgroup("", 2 * GB, GB, mounted="/job/task")
    assert available_bytes() == GB


def test_processes_share_only_the_limits_that_they_are_all_under(cgroup, monkeypatch):
    monkeypatch.setattr(devices, "processes_on_host", lambda: 2)
    assert available_bytes() == HOST // 2
    cgroup("job/task", 8 * GB, 0, pids=[1])
    cgroup("job/partner", 8 * GB, 0, pids=[2, 3])
    assert available_bytes() == 8 * GB
    cgroup("job", 10 * GB, 0)
    with pytest.raises(OptisimError, match=r"5\.0 GB is free .* for each of 2 processes"):
        require_memory(6 * GB, "it", "shrink it")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_MEM_PER_NODE=4096", 4096 * MIB - OWN),
        ("SLURM_MEM_PER_NODE=0", HOST),
        ("SLURM_MEM_PER_NODE=lots", HOST),
        ("SLURM_MEM_PER_CPU=1000 SLURM_CPUS_ON_NODE=4", 4000 * MIB - OWN),
        ("SLURM_MEM_PER_GPU=1000 SLURM_GPUS_ON_NODE=2", 2000 * MIB - OWN),
        ("SLURM_MEM_PER_NODE=4096 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=1", 1024 * MIB - OWN),
        ("SLURM_MEM_PER_NODE=4096 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2", 2048 * MIB - OWN),
        ("SLURM_MEM_PER_NODE=4096 SLURM_TASKS_PER_NODE=4", 4096 * MIB - OWN),  # a batch script, without srun
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", HOST // 4),
    ],
)
def test_a_scheduler_limits_and_divides_the_memory(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert available_bytes() == expected


def test_the_fullest_accelerator_limits_work_on_the_devices(monkeypatch):
    def gpu(used):
        return SimpleNamespace(device_kind="A100", memory_stats=lambda: {"bytes_limit": 80 * GB, "bytes_in_use": used})

    monkeypatch.setattr(devices, "local_devices", lambda: [gpu(0), gpu(20 * GB)])
    require_memory(120 * GB, "it", "shrink it", on_device=True)
    with pytest.raises(OptisimError, match=r"120\.0 GB is free on 2 x A100"):
        require_memory(121 * GB, "it", "shrink it", on_device=True)
    with pytest.raises(OptisimError, match=r"100\.0 GB is free:"):
        require_memory(120 * GB, "it", "shrink it")


@pytest.mark.parametrize("count", [1, 3])
def test_a_cpu_has_the_hosts_memory(count):
    devices.use_devices(count)
    assert len(devices.local_devices()) == count
    require_memory(HOST, "it", "shrink it", on_device=True)
    with pytest.raises(OptisimError, match=r"100\.0 GB is free:"):
        require_memory(HOST + 1, "it", "shrink it", on_device=True)


def test_a_host_check_starts_no_backend():
    program = "from optisim.memory import require_memory; require_memory(1, 'it', '')"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "none"}, check=True, timeout=60)
