import psutil
import pytest

from eyrie.models.host_memory import measure_host

V2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/container/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": "8000",
    "sys/fs/cgroup/pod/memory.current": "5000",
    "sys/fs/cgroup/pod/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000",
}
V1_SEEN_FROM_INSIDE = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 1000\ntotal_inactive_file 2000",
}


@pytest.mark.parametrize("files", [V2, V1_SEEN_FROM_INSIDE], ids=["v2", "v1"])
def test_a_containers_limit_counts_and_its_page_cache_is_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert measure_host(tmp_path) == (8000, 2000)


def test_without_a_limit_the_machine_counts(tmp_path):
    assert measure_host(tmp_path).total_bytes == psutil.virtual_memory().total
