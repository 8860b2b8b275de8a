"""The files in deploy/clusters, checked without starting Ray or calling a cloud."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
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
MIN_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version, from NVIDIA's compatibility guide
CLOUD_LIBRARIES = [
    *("boto3", "boto3.exceptions", "boto3.resources.base"),
    *("botocore", "botocore.client", "botocore.config"),
    *("googleapiclient.discovery", "googleapiclient.errors", "google_auth_httplib2", "httplib2"),
]


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


def launcher_config(name):
    """With Ray's defaults filled in, as `ray up` sees it."""
    return prepare_config(read(f"{name}.yaml"))


@pytest.fixture(params=["on-premises", "aws", "gcp"])
def config(request):
    return launcher_config(request.param)


@pytest.fixture
def import_provider(monkeypatch):
    """Imports Ray's code for a cloud, with mocks in place of the cloud's libraries."""
    for name in CLOUD_LIBRARIES:
        monkeypatch.setitem(sys.modules, name, MagicMock(__version__="1.45.0"))
    return lambda name: import_module(f"ray.autoscaler._private.{name}")


def kubernetes_spec(kind):
    objects = yaml.safe_load_all((FOLDER / "rayservice.yaml").read_text())
    (spec,) = [each["spec"] for each in objects if each["kind"] == kind]
    return spec


@pytest.fixture
def service():
    return kubernetes_spec("RayService")


def groups(service):
    cluster = service["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def containers(service):
    return [c for group in groups(service) for c in group["template"]["spec"]["containers"]]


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
    (needed,) = [r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch"]
    assert "2.9.1" not in needed.specifier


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


def test_the_autoscaler_keeps_the_gpus_that_the_rayservice_asks_for(service):
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["rayClusterConfig"]}
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    num_gpus = sum(each["min_workers"] * each["resources"].get("GPU", 0) for each in node_types)
    (app,) = yaml.safe_load(service["serveConfigV2"])["applications"]
    assert num_gpus >= Settings.parse(app["args"]).num_gpus > 0
    assert cluster["spec"]["autoscalerOptions"]["version"] == "v2"


def test_a_pod_without_a_proxy_stays_out_of_the_service(service):
    """KubeRay's own probe sees to that. It runs wget against the port that is named `serve`."""
    port = yaml.safe_load(service["serveConfigV2"])["http_options"]["port"]
    for container in containers(service):
        assert "readinessProbe" not in container
        assert {"name": "serve", "containerPort": port} in container["ports"]
    assert re.search(r"apt-get install .*\bwget\b", (FOLDER / "Dockerfile").read_text())


def test_nothing_stops_kuberay_from_mounting_a_large_dev_shm(service):
    for group, container in zip(groups(service), containers(service), strict=True):
        assert "plasma-directory" not in group["rayStartParams"]
        assert all(mount["mountPath"] != "/dev/shm" for mount in container.get("volumeMounts", []))
        assert int(container["resources"]["limits"]["memory"].removesuffix("Gi")) >= 8


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def open_ports(policy, labels, is_same_namespace):
    """Which of the API's, Ray's and one ephemeral port a pod with these labels may reach."""

    def admits(peer):
        if "namespaceSelector" in peer:
            return selects(peer["namespaceSelector"], {}) and selects(peer["podSelector"], labels)
        return is_same_namespace and selects(peer["podSelector"], labels)

    rules = [r for r in policy["ingress"] if not r.get("from") or any(map(admits, r["from"]))]
    return {
        port
        for port in (6379, 8000, 8265, 10001, 41234)
        if any(not rule.get("ports") or {"port": port} in rule["ports"] for rule in rules)
    }


def test_only_the_clusters_own_pods_reach_ray_and_nccl(service):
    policy = kubernetes_spec("NetworkPolicy")
    assert policy["policyTypes"] == ["Ingress"]  # pods need DNS, the hub and the API server
    for group in groups(service):
        labels = group["template"]["metadata"]["labels"]
        assert selects(policy["podSelector"], labels)
        assert open_ports(policy, labels, True) == {6379, 8000, 8265, 10001, 41234}
        assert open_ports(policy, labels, False) == {8000}
    another_ray = {"ray.io/is-ray-node": "yes", "app.kubernetes.io/name": "kuberay"}
    assert not selects(policy["podSelector"], another_ray)
    operator = {"app.kubernetes.io/component": "kuberay-operator"}  # by Helm or by Kustomize
    for is_same_namespace in True, False:
        assert open_ports(policy, another_ray, is_same_namespace) == {8000}
        assert open_ports(policy, operator, is_same_namespace) == {8000, 8265}


def test_the_image_finds_the_driver_where_gke_mounts_it():
    (path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(.+)$", (FOLDER / "Dockerfile").read_text(), re.M)
    assert "/usr/local/nvidia/lib64" in path.split(":")


@pytest.mark.skipif(not torch.version.cuda, reason="this torch was built without CUDA")
def test_the_files_name_the_driver_that_torch_needs():
    driver = MIN_DRIVERS[torch.version.cuda.partition(".")[0]]
    files = [FOLDER / name for name in ("aws.yaml", "gcp.yaml", "rayservice.yaml", "Dockerfile")]
    for file in *files, CHECKOUT / "docs/deploy.md":
        assert f"driver {driver} or newer" in file.read_text(), file
    for node_type in read("gcp.yaml")["available_node_types"].values():
        image = node_type["node_config"]["disks"][0]["initializeParams"]["sourceImage"]
        assert int(image.rpartition("-with-nvidia-")[2]) >= driver


def test_a_nodes_own_cuda_toolkit_is_kept_from_torch(tmp_path):
    libraries = {"a": "libcublasLt.so.13", "b c": "libcuda.so.1", "d": "libcudnn.so.9", "e": "z.so"}
    for folder, name in libraries.items():
        put(tmp_path / folder / name, "")
    inherited = ":".join(str(tmp_path / folder) for folder in libraries)
    script = (
        f"set -eu; export LD_LIBRARY_PATH='{inherited}'; source '{FOLDER}/environment.sh'; "
        "printenv LD_LIBRARY_PATH"
    )
    assert run_on_node(tmp_path, script) == f"{tmp_path}/b c:{tmp_path}/e\n"
    put(tmp_path / ".eyrie/node.env", f"LD_LIBRARY_PATH={tmp_path}/a\n")
    assert run_on_node(tmp_path, script) == f"{tmp_path}/a\n"


@pytest.mark.parametrize("node_type", ["head", "worker"])
def test_compute_engine_is_sent_paths_in_the_clusters_zone(import_provider, node_type):
    config, api = launcher_config("gcp"), MagicMock()
    zone = config["provider"]["availability_zone"]
    assert zone.startswith(config["provider"]["region"])
    compute = import_provider("gcp.node").GCPCompute(api, "project", zone, config["cluster_name"])
    machine = config["available_node_types"][node_type]["node_config"]
    compute.create_instance(machine, {"ray-node-name": "a"}, wait_for_operation=False)

    body = api.instances().insert.call_args.kwargs["body"]
    (disk,) = body["disks"]
    assert body["machineType"].startswith(f"zones/{zone}/machineTypes/g2-")
    assert disk["initializeParams"]["diskType"] == f"zones/{zone}/diskTypes/pd-balanced"
    assert body["scheduling"]["onHostMaintenance"] == "TERMINATE"
    assert disk["autoDelete"]


@pytest.mark.parametrize("node_type", ["head", "worker"])
def test_ec2_is_asked_for_our_image_and_to_delete_what_it_made(import_provider, node_type):
    config = launcher_config("aws")
    import_provider("aws.config")._check_ami(config)  # it would fill in Ubuntu 18.04
    provider = import_provider("aws.node_provider").AWSNodeProvider(config["provider"], "a")
    machine = config["available_node_types"][node_type]["node_config"]
    provider.create_node(machine | {"SubnetIds": ["subnet-1"]}, {"ray-node-name": "a"}, 1)

    request = provider.ec2_fail_fast.create_instances.call_args.kwargs
    assert (request["ImageId"], request["InstanceType"]) == ("ami-FILL-IN", "g6.2xlarge")
    (disk,) = request["BlockDeviceMappings"]
    assert disk["DeviceName"] == "/dev/sda1"  # Ubuntu's root. Any other name adds a second disk.
    instance = provider.cached_nodes["i-1"] = MagicMock(spot_instance_request_id=None)
    provider.terminate_node("i-1")
    instance.terminate.assert_called_once()


def test_ec2s_security_group_opens_only_ssh_to_others(import_provider):
    group = MagicMock()
    import_provider("aws.config")._update_inbound_rules(group, {"sg-1"}, launcher_config("aws"))
    within, ssh = group.authorize_ingress.call_args.kwargs["IpPermissions"]
    assert (within["IpProtocol"], within["UserIdGroupPairs"]) == ("-1", [{"GroupId": "sg-1"}])
    assert (ssh["FromPort"], ssh["ToPort"]) == (22, 22)
