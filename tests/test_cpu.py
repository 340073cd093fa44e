import os

import pytest

from runtime.support import cpu


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000\n", "memory.max": "5000\n"}, 2, 5000),
        ("0::/", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, 9000),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000", "a/b/memory.max": "70"}, 1, 70),
        ("0::/a", {"cpu.max": "9900000 100000", "other/memory.max": "70"}, 64, 9000),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4000",
            },
            3,
            4000,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 9000),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, memberships, files, cores, memory):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpu, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cpu, "_GROUPS", tmp_path)
    monkeypatch.setattr(cpu, "_physical_memory", lambda: 9000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (cpu.usable_cores(), cpu.usable_memory()) == (cores, memory)


def test_this_machine_has_cores_and_memory():
    assert 1 <= cpu.usable_cores() <= os.cpu_count() and 2**28 < cpu.usable_memory() < 2**50
