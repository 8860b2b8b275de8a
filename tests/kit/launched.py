"""A cluster that `ray up` launches from the on-premises file, on pretend machines."""

import json
import shlex
import shutil
import subprocess
import sys
from functools import cached_property

import yaml

from tests.kit.machines import CHECKOUT, HOME
from tests.kit.quiet import NETWORK_GUARD
from tests.kit.server import KEY

FILE = "deploy/clusters/on-premises.yaml"
BIN = f"{sys.prefix}/bin"
_KEY_MOUNT = "~/.eyrie/cluster.env: ~/.eyrie/cluster.env"
# The nodes share one host's cores and memory, and each would take them all for its own.
_SMALL_NODE = """
RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=268435456
RAY_OVERRIDE_RESOURCES='{"CPU": 2}'
RAY_memory_monitor_refresh_ms=0
CUDA_VISIBLE_DEVICES=
HF_ENDPOINT=http://127.0.0.1:8100
HF_HUB_DISABLE_TELEMETRY=1
"""


class Launched:
    """Does what docs/deploy.md asks of an operator. The first node is the head."""

    def __init__(self, operator, nodes):
        self.operator, self.nodes, self.head = operator, nodes, nodes[0]
        operator.shell('ssh-keygen -q -t ed25519 -N "" -f key')
        operator.write(".eyrie/cluster.env", f"EYRIE_API_KEY={KEY}\n")
        self._write_checkout()
        for node in nodes:
            node.accept_ssh(operator.path("key.pub").read_text())
            self._stand_in_for_install(node)

    def _write_checkout(self):
        text = (CHECKOUT / FILE).read_text()
        config = yaml.safe_load(text.replace(f"# {_KEY_MOUNT}", _KEY_MOUNT))
        head_ip, *worker_ips = (node.address for node in self.nodes)
        config["provider"] |= {"head_ip": head_ip, "worker_ips": worker_ips}
        config["auth"] = {"ssh_user": "root", "ssh_private_key": "~/key"}
        config["head_setup_commands"] = config["worker_setup_commands"] = []  # pip needs an index

        copy = self.operator.path("checkout")
        copy.mkdir()
        parts = [part for part in config["file_mounts"].values() if not part.startswith("~")]
        subprocess.run(["cp", "-a", *parts, copy], cwd=CHECKOUT, check=True)
        (copy / FILE).write_text(yaml.safe_dump(config))

    def _stand_in_for_install(self, node):
        """The libraries are this environment's, and Eyrie is the copy that `ray up` brings."""
        paths = f"PYTHONPATH={HOME}/.eyrie/checkout:{HOME}/guard"
        node.write(".eyrie/node.env", _SMALL_NODE + paths)
        node.path(".eyrie/venv").symlink_to(sys.prefix)
        own = ["localhost", "0.0.0.0", *(n for m in self.nodes for n in (m.name, m.address))]
        guard = NETWORK_GUARD.replace('"localhost"', ", ".join(map(repr, own)))
        node.write("guard/sitecustomize.py", guard)

    def change_settings(self, **changes):
        file = self.operator.path(f"checkout/{FILE}").with_name("settings.yaml")
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | changes))

    def share(self, folder):
        """Copies a folder to one path on every node, and returns that path."""
        for node in self.nodes:
            shutil.copytree(folder, node.path(folder.name))
        return str(HOME / folder.name)

    def publish(self, folder):
        """Serves a model from a hub on each node's loopback, and returns its name there."""
        name, copy = f"test/{folder.name}", self.share(folder)
        command = f"cd {CHECKOUT} && exec {BIN}/python -m tests.kit.hub 8100 {name} {copy}"
        for node, hub in [(node, node.start(command)) for node in self.nodes]:
            assert hub.stdout.readline() == "ready\n"
            node.adopt_processes()
        return name

    def ray(self, verb, *arguments, seconds=900):
        command = shlex.join([f"{BIN}/ray", verb, FILE, *arguments])
        return self.operator.shell(f"cd checkout && {command}", seconds)

    def request(self, route, body=None, key=KEY):
        """The curl command for a request to the head."""
        words = ["curl", "-sSN", "--max-time", "300", f"http://{self.head.address}:8000{route}"]
        words += ["-H", f"Authorization: Bearer {key}"]
        if body:
            words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
        return shlex.join(words)

    def ask(self, route, body=None):
        return json.loads(self.operator.shell(self.request(route, body) + " --fail-with-body", 310))

    def python(self, program):
        """Runs a program on the head, and returns the JSON that it prints last."""
        environment = "source .eyrie/checkout/deploy/clusters/environment.sh"
        printed = self.head.shell(f"{environment} && python -c {shlex.quote(program)}", 300)
        return json.loads(printed.splitlines()[-1])

    @cached_property
    def by_ray_id(self):
        """/cluster names nodes as Ray does."""
        addresses = self.python(
            "import json, ray; ray.init('auto');"
            "print(json.dumps({n['NodeManagerAddress']: n['NodeID'] for n in ray.nodes()}))"
        )
        return {addresses[node.address]: node for node in self.nodes}

    def outside_contacts(self, node):
        """What any Python process of the node has tried to reach, other than the nodes."""
        assert "worker.py" in node.path("guard/sitecustomize.py.guarded").read_text()
        contacts = node.path("guard/sitecustomize.py.contacts")
        return contacts.read_text().splitlines() if contacts.exists() else []

    def logs(self):
        """The ends of the logs of the workers' set-up. They go when the machines do."""
        logs = self.head.path("/tmp/ray")
        names = ["monitor.log", "monitor.out", "monitor.err"]
        files = [f for name in names for f in sorted(logs.glob(f"session_2*/logs/{name}"))]
        ends = (f"==> {file.name}\n{file.read_text(errors='replace')[-4000:]}" for file in files)
        return "\n".join(ends)
