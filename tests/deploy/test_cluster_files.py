"""The files in deploy/clusters, checked without starting Ray or calling a cloud."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

import eyrie
from eyrie.cluster.settings import Settings
from eyrie.deploy.serve.discovery import APP_NAME

CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / "deploy" / "clusters"
ON_NODE = "~/.eyrie/checkout/deploy/clusters"
PROXY_CALLBACK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PACKAGES = [link.name for link in (CHECKOUT / "eyrie").iterdir() if link.is_symlink()]
PARTS = {"pyproject.toml", PROJECT["readme"], "LICENSE", "eyrie", *PACKAGES}


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


def launcher_config(name):
    """With Ray's defaults filled in, as `ray up` sees it."""
    return prepare_config(read(f"{name}.yaml"))


@pytest.fixture(params=["on-premises", "aws", "gcp"])
def config(request):
    return launcher_config(request.param)


@pytest.fixture
def service():
    return read("rayservice.yaml")["spec"]


def containers(service):
    cluster = service["rayClusterConfig"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [c for group in groups for c in group["template"]["spec"]["containers"]]


def run_on_node(home, script):
    """In the environment that `ray up` gives its commands."""
    given = {"OMP_NUM_THREADS": "1", "RAY_USAGE_STATS_ENABLED": "1"}
    environment = given | {"HOME": str(home), "PATH": os.environ["PATH"]}
    return subprocess.check_output(["bash", "-c", script], env=environment, text=True)


def node_environment(home):
    listing = run_on_node(home, f"source '{FOLDER}/environment.sh' && env")
    return dict(line.split("=", 1) for line in listing.splitlines())


def put(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o700)


def test_ray_accepts_the_launcher_file(config):
    validate_config(config)
    assert config["auth_mode"] == "token"


def test_nodes_get_what_an_install_needs_and_nothing_else(config):
    assert config["file_mounts"] == {f"~/.eyrie/checkout/{part}": part for part in PARTS}
    copied = re.findall(r"^COPY (.+) \S+$", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
    assert set(" ".join(copied).split()) == PARTS


@pytest.mark.parametrize("role", ["head", "worker"])
def test_only_our_script_installs_and_ray_starts_in_our_environment(config, role):
    setup = config[f"{role}_setup_commands"]
    assert setup[-1].startswith(f"bash {ON_NODE}/install.sh {role}")
    assert not any("pip" in command for command in setup)  # Ray's defaults take a nightly build
    (start,) = [c for c in config[f"{role}_start_ray_commands"] if "ray start" in c]
    assert start.startswith(f"source {ON_NODE}/environment.sh && close_ray_folder && ")
    assert "--dashboard-host" not in start


def test_a_torch_whose_loader_can_run_code_is_not_accepted():
    (torch,) = [r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch"]
    assert "2.9.1" not in torch.specifier


def pinned_versions():
    lines = (CHECKOUT / "deploy/constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): version for name, version in pins}


def test_the_constraints_pin_every_dependency_to_a_version_that_pyproject_allows(service):
    pinned = pinned_versions()
    extras = PROJECT["optional-dependencies"]
    needed = PROJECT["dependencies"] + extras["dev"] + extras["clients"]
    for requirement in map(Requirement, needed):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier
    assert service["rayClusterConfig"]["rayVersion"] == pinned["ray"]


@pytest.mark.parametrize("file", [CHECKOUT / "Makefile", FOLDER / "Dockerfile"])
def test_make_and_the_dockerfile_install_with_the_constraints(file):
    installs = [line for line in file.read_text().splitlines() if "pip install" in line]
    assert installs
    assert all(re.search(r"--constraint \S*deploy/constraints.txt", line) for line in installs)


def test_the_head_installs_with_the_constraints_and_a_worker_with_the_heads_versions(tmp_path):
    copy = tmp_path / "checkout/deploy/clusters"  # the script deletes its checkout's build/
    shutil.copytree(FOLDER, copy)
    put(tmp_path / ".eyrie/venv/bin/pip", '#!/bin/sh\necho "$@"')
    for role, expected in ("head", copy / "../constraints.txt"), ("worker", ".eyrie/versions.txt"):
        words = run_on_node(tmp_path, f"bash '{copy}/install.sh' {role}").split()
        given = Path(words[words.index("--constraint") + 1])
        assert given.resolve() == (tmp_path / expected).resolve()


def test_a_node_takes_the_operators_variables_but_stays_quiet(tmp_path):
    put(tmp_path / ".eyrie/cluster.env", "EYRIE_API_KEY=k\nHF_HOME=/a\nRAY_AUTH_MODE=disabled\n")
    put(tmp_path / ".eyrie/node.env", "HF_HOME=/b\n")
    environment = node_environment(tmp_path)
    expected = QUIET | {"RAY_AUTH_MODE": "token", "EYRIE_API_KEY": "k", "HF_HOME": "/b"}
    assert environment.items() >= expected.items()
    assert "OMP_NUM_THREADS" not in environment


def test_the_proxies_callback_exists(tmp_path):
    assert callable(pkgutil.resolve_name(node_environment(tmp_path)[PROXY_CALLBACK]))


@pytest.mark.parametrize(("name", "num_nodes"), [("on-premises", 3), ("aws", 2), ("gcp", 2)])
def test_ray_up_ends_by_deploying_on_all_the_nodes(tmp_path, name, num_nodes):
    config = launcher_config(name)
    assert config["head_start_ray_commands"][-1] == f"bash {ON_NODE}/deploy.sh"
    put(tmp_path / "ray_bootstrap_config.yaml", json.dumps(config))
    put(tmp_path / ".eyrie/venv/bin/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    put(tmp_path / ".eyrie/venv/bin/eyrie", '#!/bin/sh\necho "$@"')
    assert run_on_node(tmp_path, f"bash '{FOLDER}/deploy.sh' --port 1") == (
        f"deploy --config {FOLDER}/settings.yaml --wait-for-nodes {num_nodes} --port 1\n"
    )


def test_nothing_listens_beyond_loopback_without_a_key(service):
    assert Settings.parse(read("settings.yaml")).host == "127.0.0.1"
    assert read("serve.yaml")["http_options"]["host"] == "127.0.0.1"
    for container in containers(service):
        (key,) = [variable for variable in container["env"] if variable["name"] == "EYRIE_API_KEY"]
        assert not key["valueFrom"]["secretKeyRef"].get("optional")


def test_serve_accepts_both_configs_and_eyrie_builds_their_apps(service):
    for values in read("serve.yaml"), yaml.safe_load(service["serveConfigV2"]):
        (app,) = ServeDeploySchema.model_validate(values).applications
        assert (app.name, app.import_path) == (APP_NAME, "eyrie:build_app")
        assert eyrie.build_app(app.args)


def test_pods_are_set_up_as_launched_nodes_are(tmp_path, service):
    node = node_environment(tmp_path)
    for container in containers(service):
        pod = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        assert pod.keys() >= {*QUIET, PROXY_CALLBACK}
        assert pod.items() <= node.items()
    assert service["rayClusterConfig"]["authOptions"] == {"mode": "token"}
    assert (
        """echo '{}' > "$HOME/ray_bootstrap_config.yaml\"""" in (FOLDER / "Dockerfile").read_text()
    )


def test_the_smallest_rayservice_has_the_gpus_that_it_asks_for(service):
    (app,) = yaml.safe_load(service["serveConfigV2"])["applications"]
    (group,) = service["rayClusterConfig"]["workerGroupSpecs"]
    gpus = int(containers(service)[-1]["resources"]["limits"]["nvidia.com/gpu"])
    assert group["minReplicas"] * gpus >= Settings.parse(app["args"]).num_gpus > 0
