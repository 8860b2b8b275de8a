# Eyrie on EC2, with one L4 GPU a node. This file has never been launched. Fill in `ImageId`, and
# from the root of the checkout run
#
#     pip install boto3
#     ray up deploy/clusters/aws.yaml
#
# settings.yaml says what is served. docs/deploy.md has the rest.
cluster_name: eyrie
auth_mode: token
max_workers: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # else `ray down` only stops the instances, and their disks are billed

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}  # Ray looks up the instance type's CPUs and GPUs
    node_config: &machine
      InstanceType: g6.2xlarge
      # torch needs NVIDIA's driver 580 or newer, which Ray's default image lacks. This prints the
      # region's id for Ubuntu 24.04 with a current driver:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: ami-FILL-IN
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  worker:
    min_workers: 1
    max_workers: 3
    resources: {}
    node_config:
      <<: *machine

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

# Ray's own setup commands, which these replace, would install a nightly build of Ray.
setup_commands:
  # Triton compiles against Python's headers. A new machine's own updates may hold apt's locks.
  - >-
    for attempt in {1..30}; do
    sudo apt-get update && sudo apt-get install -y gcc python3-dev python3-venv && exit;
    sleep 10; done; exit 1
  # `ray down` and `ray exec` look for `ray` on the PATH.
  - grep -qsF .eyrie/venv ~/.bashrc || echo 'PATH=$PATH:~/.eyrie/venv/bin' >> ~/.bashrc
head_setup_commands:
  - bash ~/.eyrie/checkout/deploy/clusters/install.sh head boto3
worker_setup_commands:
  - bash ~/.eyrie/checkout/deploy/clusters/install.sh worker

head_start_ray_commands:
  - ~/.eyrie/venv/bin/ray stop
  - >-
    source ~/.eyrie/checkout/deploy/clusters/environment.sh && close_ray_folder &&
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/.eyrie/checkout/deploy/clusters/deploy.sh
worker_start_ray_commands:
  - ~/.eyrie/venv/bin/ray stop
  - >-
    source ~/.eyrie/checkout/deploy/clusters/environment.sh && close_ray_folder &&
    ray start --address="$RAY_HEAD_IP:6379"
