# Eyrie on machines that you can reach by ssh. Fill in `provider` and `auth`, and from the root of
# the checkout run
#
#     ray up deploy/clusters/on-premises.yaml
#
# settings.yaml says what is served. docs/deploy.md has the rest.
cluster_name: eyrie
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/eyrie  # it is copied to the head, so make one for this cluster alone

# The parts are named because Ray reads every file under a mount, excluded or not, and the whole
# checkout would include .venv.
file_mounts:
  ~/.eyrie/checkout/pyproject.toml: pyproject.toml
  ~/.eyrie/checkout/README.md: README.md
  ~/.eyrie/checkout/LICENSE: LICENSE
  ~/.eyrie/checkout/eyrie: eyrie
  ~/.eyrie/checkout/actors: actors
  ~/.eyrie/checkout/cluster: cluster
  ~/.eyrie/checkout/deploy: deploy
  ~/.eyrie/checkout/models: models
  # Variables for every node, such as EYRIE_API_KEY and HF_TOKEN:
  # ~/.eyrie/cluster.env: ~/.eyrie/cluster.env
rsync_exclude: [__pycache__]
cluster_synced_files: [~/.eyrie/versions.txt]

setup_commands:
  # `ray down` and `ray exec` look for `ray` on the PATH.
  - grep -qsF .eyrie/venv ~/.bashrc || echo 'PATH=$PATH:~/.eyrie/venv/bin' >> ~/.bashrc
head_setup_commands:
  - bash ~/.eyrie/checkout/deploy/clusters/install.sh head
worker_setup_commands:
  - bash ~/.eyrie/checkout/deploy/clusters/install.sh worker

head_start_ray_commands:
  - ~/.eyrie/venv/bin/ray stop
  # The default autoscaler, v2, leaves one of these workers unstarted, so the head runs v1.
  # RAY_CLOUD_INSTANCE_ID is head_ip. Left to itself, Ray takes the address of the default route.
  - >-
    source ~/.eyrie/checkout/deploy/clusters/environment.sh && close_ray_folder &&
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --node-ip-address="$RAY_CLOUD_INSTANCE_ID"
  - bash ~/.eyrie/checkout/deploy/clusters/deploy.sh
worker_start_ray_commands:
  - ~/.eyrie/venv/bin/ray stop
  # `ray down` stops only the head. A worker's processes then end, but a log monitor never would.
  - >-
    source ~/.eyrie/checkout/deploy/clusters/environment.sh && close_ray_folder &&
    ray start --address="$RAY_HEAD_IP:6379" --include-log-monitor=false
