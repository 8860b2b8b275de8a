"""Pretend machines on a network with no route out. They need root.

Each has its own network, processes, /tmp and home, and shares the rest of the files. Nothing is
named or mounted outside the namespaces, so nothing outlasts this process, however it ends.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = Path("/tmp/home")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENVIRONMENT = {"PATH": _PATH, "HOME": str(HOME), "USER": "root", "LANG": "C.UTF-8"}
_NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
_PROGRAMS = ["sshd", "ssh", "rsync", "curl", "ip", "uptime", "unshare", "nsenter"]


def obstacle():
    """Why there can be no such machines here, or None."""
    if os.geteuid() != 0:
        return "making namespaces needs root"
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return (
            f"{', '.join(missing)} not found: "
            "apt-get install openssh-server rsync curl iproute2 procps"
        )
    trial = subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True)
    return f"namespaces are refused: {trial.stderr.decode().strip()}" if trial.returncode else None


@contextmanager
def network(*names):
    """Yields a machine for each name, all on one bridge."""
    addresses = {name: f"192.0.2.{10 + at}" for at, name in enumerate(names)}
    hosts = "\n".join(["127.0.0.1 localhost", *(f"{a} {name}" for name, a in addresses.items())])
    with ExitStack() as stack:
        switch = Machine("switch", None, stack.enter_context(_boot("switch", hosts)))
        switch.shell("ip link add name br0 type bridge && ip link set br0 up")
        machines = []
        for name, address in addresses.items():
            machine = Machine(name, address, stack.enter_context(_boot(name, hosts)))
            # From outside the switch's PID namespace, where the machine's number means something.
            cable = f"ip link add name to-{name} up master br0 type veth"
            cable += f" peer name eth0 netns {machine.pid}"
            subprocess.run(
                ["nsenter", f"--target={switch.pid}", "--net", *cable.split()],
                env=_ENVIRONMENT,
                check=True,
            )
            machine.shell(f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
            machines.append(machine)
        yield machines


@contextmanager
def _boot(name, hosts):
    needed = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
    hidden = sorted(folder for folder in needed if folder.is_relative_to("/tmp"))
    script = Path(__file__).with_name("machine.sh")
    with subprocess.Popen(
        ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", script, name, hosts, *hidden],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_ENVIRONMENT,
        start_new_session=True,
    ) as holder:
        said = holder.stdout.readline()
        assert said == b"ready\n", f"{name} did not boot: {said.decode()}"
        yield psutil.Process(holder.pid).children()[0].pid


class Machine:
    def __init__(self, name, address, pid):
        self.name, self.address, self.pid = name, address, pid
        self._own = {process.pid for process in self._every_process()}

    def path(self, inside):
        """Where this process finds one of the machine's files. A relative path starts at home."""
        return Path(f"/proc/{self.pid}/root{HOME / inside}")

    def write(self, inside, text):
        file = self.path(inside)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o600)

    def start(self, script, **options):
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES]
        return subprocess.Popen(
            [*enter, "bash", "-c", f"cd && {script}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=_ENVIRONMENT,
            text=True,
            **options,
        )

    def shell(self, script, seconds=60):
        process = self.start(script, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=seconds)
        assert process.returncode == 0, f"on {self.name}: {script}\n{output}\n{errors}"
        return output

    def accept_ssh(self, public_key):
        self.write(".ssh/authorized_keys", public_key)
        self.write(
            "/run/sshd_config",
            "HostKey /run/host_key\nPasswordAuthentication no\n"
            "StrictModes no\n",  # the home is under /tmp, where anyone may write
        )
        self.shell('ssh-keygen -q -t ed25519 -N "" -f /run/host_key')
        self.shell('"$(command -v sshd)" -f /run/sshd_config -E /run/sshd.log')
        self.adopt_processes()

    def adopt_processes(self):
        """What runs now counts as the machine's own."""
        self._own = {process.pid for process in self._every_process()}

    def programs(self):
        """The command lines of what runs now, apart from the machine's own processes."""
        lines = []
        for process in self._every_process():
            with suppress(psutil.NoSuchProcess):
                if process.pid not in self._own:
                    lines.append(" ".join(process.cmdline()).strip())
        return [line for line in lines if line and not line.startswith(("sshd", "ssh: "))]

    def lose(self):
        """As in a power cut: the link goes first, so that no peer hears a connection close."""
        self.shell("ip link set eth0 down")
        os.kill(self.pid, signal.SIGKILL)

    def _every_process(self):
        namespace = Path(f"/proc/{self.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace:
                    yield process
