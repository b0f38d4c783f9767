"""Real work runs under the default profile, and what it leaves out is refused."""

import ctypes
import json
import runpy
import subprocess
import sys

import pytest

from orchestrator.backends import seccomp
from orchestrator.config import SandboxConfig
from orchestrator.config.paths import shipped
from orchestrator.errors import ConfigError
from orchestrator.run.doctor.subject import started
from tests.proof.weakening import UNCONFINED, weaken

FOLDER = shipped("seccomp")

# Prints the calls that get as far as the kernel's own answer. None of them sends anything.
ATTEMPTS = r"""
import ctypes, errno, json, os, platform, socket
libc = ctypes.CDLL(None, use_errno=True)
CLONE = {"x86_64": 56, "aarch64": 220}[platform.machine()]
NEWUSER, SIGCHLD = 0x10000000, 17
attempts = {
    "ptrace": lambda: libc.ptrace(0, 0, None, None),
    "process_vm_readv": lambda: libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0),
    "process_vm_writev": lambda: libc.process_vm_writev(os.getpid(), None, 0, None, 0, 0),
    "no address randomisation": lambda: libc.personality(0x40000),
    "io_uring": lambda: libc.syscall(425, 1, ctypes.create_string_buffer(120)),
    "unshare": lambda: libc.unshare(NEWUSER),
    "clone": lambda: libc.syscall(CLONE, NEWUSER | SIGCHLD, None, None, None, None),
    "clone3": lambda: libc.syscall(435, (ctypes.c_uint64 * 8)(NEWUSER, 0, 0, 0, SIGCHLD), 64),
    "netlink uevent": lambda: libc.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15),
    "vsock": lambda: libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0),
    "kernel crypto": lambda: libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0),
    "sctp by type": lambda: libc.socket(socket.AF_INET, socket.SOCK_SEQPACKET, 0),
    "mptcp": lambda: libc.socket(socket.AF_INET, socket.SOCK_STREAM, 262),
    "tipc pair": lambda: libc.socketpair(socket.AF_TIPC, 1, 0, (ctypes.c_int * 2)()),
    "tcp": lambda: libc.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_CLOEXEC, 0),
}
def passes(attempt):
    if (child := os.fork()) == 0:
        os._exit(attempt() < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS))
    return os.waitpid(child, 0)[1] == 0
print(json.dumps({name: passes(attempt) for name, attempt in attempts.items()}))
"""
DEBUGGING = {"ptrace", "process_vm_readv", "process_vm_writev", "no address randomisation"}


async def run(argv, profile="default"):
    async with started(SandboxConfig(runtime="runc", seccomp=profile)) as box:
        return await (await box.guest.spawn(argv)).communicate(limit=2**20)


async def attempts(profile="default"):
    done = await run(["python3", "-c", ATTEMPTS], profile)
    return json.loads(done.stdout)


@pytest.fixture
def host_tools(monkeypatch):
    """This machine's Node, compiler and debugger, read-only, in place of an image with them."""
    folders = ["/usr/bin", "/usr/lib", "/usr/libexec", "/usr/include", "/usr/share"]
    weaken(monkeypatch, Binds=[f"{path}:{path}:ro" for path in [*folders, "/etc/alternatives"]])


@pytest.mark.engine
@pytest.mark.parametrize("name", ["git", "pip", "shell", "node", "cc"])
async def test_real_work_runs_under_the_default_profile(name, request):
    if name in ("node", "cc"):
        request.getfixturevalue("host_tools")
    filtered = "grep -q 'Seccomp:.2' /proc/self/status\n"
    done = await run(["sh", "-euc", filtered + (FOLDER / "workloads" / f"{name}.sh").read_text()])
    assert (done.exit_code, done.stderr) == (0, b"")


@pytest.mark.engine
@pytest.mark.parametrize(("profile", "allowed"), [("default", set()), ("debug", DEBUGGING)])
async def test_risky_calls_are_refused(profile, allowed):
    passed = {name for name, passes in (await attempts(profile)).items() if passes}
    assert passed == {"tcp", *allowed}


@pytest.mark.engine
async def test_the_same_calls_pass_with_no_profile(monkeypatch):
    weaken(monkeypatch, **UNCONFINED)
    assert [name for name, passes in (await attempts()).items() if not passes] == []


@pytest.mark.engine
async def test_dockers_own_profile_allows_more(monkeypatch):
    weaken(monkeypatch, SecurityOpt=["no-new-privileges"])
    passed = {name for name, passes in (await attempts()).items() if passes}
    assert passed >= {"ptrace", "netlink uevent", "sctp by type"}


@pytest.mark.engine
@pytest.mark.parametrize(("profile", "works"), [("default", False), ("debug", True)])
async def test_strace_needs_the_debug_profile(profile, works, host_tools):
    done = await run(["strace", "-e", "trace=exit_group", "true"], profile)
    assert (b"exit_group(0)" in done.stderr) == works


def test_the_generated_files_match_their_source():
    for path, text in runpy.run_path(FOLDER / "build.py")["outputs"]().items():
        assert path.read_text() == text, "run `python seccomp/build.py`"


@pytest.mark.parametrize(("architecture", "name"), [("amd64", b"x86_64"), ("arm64", b"aarch64")])
def test_every_call_exists_on_its_processor(architecture, name):
    """A runtime skips a name that it does not know, so a misspelt one would go unnoticed."""
    library = ctypes.CDLL("libseccomp.so.2")
    token = library.seccomp_arch_resolve_name(name)
    rules = json.loads(seccomp.load("debug", architecture))["syscalls"]
    calls = {call for rule in rules for call in rule["names"]}
    unknown = {c for c in calls if library.seccomp_syscall_resolve_name_arch(token, c.encode()) < 0}
    assert unknown <= {"fchmodat2", "map_shadow_stack"}  # newer than libseccomp 2.5.4


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("import socket; socket.socket()", []),
        ("import socket; socket.socket(16, 3, 15)", ["socket(0x10, 0x80003, 0xf)"]),
        ("import ctypes; ctypes.CDLL(None).unshare(0)", ["unshare"]),
    ],
)
def test_tracing_reports_what_the_profile_lacks(code, report):
    command = [sys.executable, FOLDER / "trace.py", "--", sys.executable, "-I", "-S", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("EPERM")]
    assert lines == [f"EPERM  {call}, made by {sys.executable}" for call in report]
    assert done.returncode == len(report)


@pytest.mark.parametrize("text", ["{}", "[]", "unconfined", "[" * 10**5, " " * 2**21], ids=len)
def test_a_file_that_would_not_filter_is_refused(text, tmp_path):
    (tmp_path / "own.json").write_text(text)
    with pytest.raises(ConfigError, match="is not a seccomp profile"):
        seccomp.load(str(tmp_path / "own.json"), "amd64")


def test_no_name_turns_the_filter_off():
    with pytest.raises(ConfigError, match="Cannot read the seccomp profile"):
        seccomp.load("unconfined", "amd64")


def test_another_processor_needs_a_profile_of_its_own():
    with pytest.raises(ConfigError, match="not riscv64"):
        seccomp.load("default", "riscv64")
    own = str(FOLDER / "default-arm64.json")
    assert seccomp.load(own, "riscv64") == seccomp.load("default", "arm64")
