"""What a pod is like from inside, and which pods are refused."""

import subprocess

import pytest

from orchestrator.errors import ConfigError
from orchestrator.guard.isolation import pod_request

pytestmark = pytest.mark.engine


async def test_the_pod_is_hardened_inside(cluster, runtime, caplog):
    pod, guest = await cluster.boot(runtime=runtime, limits={"scratch": "8m", "disk": "16m"})

    async def works(script):
        return (await cluster.sh(guest, script)).exit_code == 0

    assert (pod.isolation.runtime, pod.isolation.gvisor) == (runtime, runtime == "runsc")
    assert caplog.messages == []
    assert pod.isolation.image_digest.startswith("sha256:")
    assert await works("dmesg | grep gVisor") == (runtime == "runsc")
    assert await works("test $PPID = 1 && test $(id -u) = 1000")
    assert await works("grep -E 'CapBnd:.0{16}' /proc/self/status")
    assert not await works("touch /var/tmp/file")
    assert not await works("test -e /var/run/secrets")
    assert not await works("echo x > /root/termination-log || echo x > /dev/termination-log")
    assert await works("cat /proc/[0-9]*/environ | grep -a HOME=")
    assert not await works("cat /proc/[0-9]*/environ | grep -a KUBERNETES_")
    for folder, mebibytes in [("/tmp", 8), ("$HOME", 8), ("/workspace", 16)]:
        assert await works(f"head -c {mebibytes - 1}M /dev/zero > {folder}/file")
        assert not await works(f"head -c {mebibytes + 1}M /dev/zero > {folder}/file")


@pytest.mark.parametrize(
    ("profile", "recorded", "can_trace"),
    [
        (None, "RuntimeDefault", True),
        ("orchestrator/default.json", "Localhost/orchestrator/default.json", False),
    ],
)
async def test_the_chosen_seccomp_profile_applies(cluster, profile, recorded, can_trace):
    pod, guest = await cluster.boot(kubernetes={"seccomp_profile": profile})
    status = await cluster.sh(guest, "cat /proc/self/status")
    trace = await cluster.sh(guest, "python3 -c 'import ctypes; exit(ctypes.CDLL(None).ptrace(0))'")
    assert pod.isolation.seccomp == recorded
    assert b"Seccomp:\t2" in status.stdout
    assert b"NoNewPrivs:\t1" in status.stdout
    assert (trace.exit_code == 0) == can_trace


@pytest.mark.parametrize(("network", "reached"), [("open", "API and DNS"), ("dns-only", "DNS")])
async def test_a_pod_with_an_open_network_is_refused(cluster, network, reached):
    """The deny-all policy is in place, and this cluster ignores it."""
    with pytest.raises(ConfigError, match=f"the cluster's {reached} service.*network-policy.yaml"):
        await cluster.launch(runtime=network)
    pods = await (await cluster.api()).ours()
    assert network not in [pod["spec"].get("runtimeClassName") for pod in pods]


async def test_the_same_network_is_accepted_behind_a_firewall(cluster):
    _, guest = await cluster.boot(runtime="filtered")
    assert b"eth0" in (await cluster.sh(guest, "cat /proc/net/dev")).stdout
    assert (await cluster.sh(guest, "hostname --ip-address")).stdout == b"127.0.0.1\n"


async def test_gvisor_under_another_name_that_drops_sizes_is_seen_for_what_it_is(cluster, caplog):
    pod, guest = await cluster.boot(runtime="sandboxed", limits={"scratch": "8m"})
    assert pod.isolation.gvisor
    [warning] = caplog.messages
    assert "no size limit to /tmp, /dev/shm," in warning
    for folder, code in [("/tmp", 0), ("$HOME", 1)]:
        assert (await cluster.sh(guest, f"head -c 9M /dev/zero > {folder}/f")).exit_code == code


async def test_a_memory_limit_that_the_node_cannot_reach_is_named(cluster, runtime, caplog):
    asked = 30 if runtime == "runc" else 31  # a warning is given only once
    limits = {"memory": f"{asked}t"}
    await cluster.launch(runtime=runtime, limits=limits, kubernetes={"namespace": "no-quota"})
    assert "but the node has only" in caplog.text


async def test_a_pod_that_admission_changed_is_refused(cluster):
    with pytest.raises(ConfigError, match="Exempt the namespace injected") as refusal:
        await cluster.launch(kubernetes={"namespace": "injected"})
    for part in ("containers[mesh]", "containers[sandbox].env[CLOUD_KEY]", "volumes[identity]"):
        assert f"added {part}" in str(refusal.value)
    assert "made-up-secret" not in str(refusal.value)
    assert await cluster.names("injected") == []


async def test_a_pod_that_can_fill_the_nodes_disk_is_refused(cluster, monkeypatch, runtime):
    """A folder such as the node mounts for an image's VOLUME, and the usual termination log."""
    build = pod_request.request

    def with_node_files(*arguments):
        pod = build(*arguments)
        (container,) = pod["spec"]["containers"]
        pod["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
        container["volumeMounts"].append({"name": "data", "mountPath": "/data"})
        container["terminationMessagePath"] = "/termination-log"
        return pod

    monkeypatch.setattr(pod_request, "request", with_node_files)
    with pytest.raises(ConfigError, match=r"disk at /data, /termination-log\. .*VOLUME"):
        await cluster.launch(runtime=runtime)


async def test_the_shipped_namespace_enforces_pod_security(cluster):
    """So every other launch shows that our pod passes it."""
    spec = {"containers": [{"name": "plain", "image": "example.com/pause:test"}]}
    with pytest.raises(ConfigError, match='violates PodSecurity "restricted'):
        await (await cluster.api()).create({"metadata": {"name": "plain"}, "spec": spec})


@pytest.mark.parametrize(
    ("action", "answer"),
    [("create pods", "yes"), ("get secrets", "no"), ("patch pods", "no"), ("get nodes", "no")],
)
def test_the_tests_have_only_the_shipped_role(action, answer):
    command = ["kubectl", "auth", "can-i", "--namespace=orchestrator", *action.split()]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == answer
