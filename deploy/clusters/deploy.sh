#!/usr/bin/env bash
# On the head: waits for the nodes that the cluster's file asks for, then deploys settings.yaml.
# Arguments go to `eyrie deploy`, and override both.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=deploy/clusters/environment.sh
source "$here/environment.sh"

num_nodes=$(python -c '
import sys, yaml
kinds = yaml.safe_load(sys.stdin)["available_node_types"].values()
print(1 + sum(kind.get("min_workers", 0) for kind in kinds))' < ~/ray_bootstrap_config.yaml)

exec eyrie deploy --config "$here/settings.yaml" --wait-for-nodes "$num_nodes" "$@"
