# shellcheck shell=bash
# Sourced before `ray start` on every node. Ray's actors inherit what is set here.

PATH=~/.eyrie/venv/bin:$PATH
unset OMP_NUM_THREADS  # `ray up` sets it to 1, and actors would inherit that
ulimit -n "$(ulimit -Hn)"

# Without these, Ray takes about a minute to give up on a node that has gone silent.
export RAY_health_check_period_ms=1000
export RAY_health_check_timeout_ms=3000
export RAY_health_check_failure_threshold=5
# How long a worker's actors outlast the head. On premises, `ray down` stops only the head.
export RAY_gcs_rpc_server_reconnect_timeout_s=20
# Workers are niced by default, and so would wait for Ray's own housekeeping.
export RAY_worker_niceness=0

# torch's wheels bring cuBLAS and cuDNN. With a toolkit's on this path, as on AWS's GPU images, parts
# of both versions get loaded, and convolutions and matmuls fail.
without_cuda_toolkits() (
    IFS=:
    kept=()
    for folder in $1; do
        compgen -G "$folder/libcublas*" || compgen -G "$folder/libcudnn*" || kept+=("$folder")
    done > /dev/null
    echo "${kept[*]}"
)
LD_LIBRARY_PATH=$(without_cuda_toolkits "${LD_LIBRARY_PATH-}")

# The operator's variables: those that `ray up` brought, then this machine's own.
set -a
for file in ~/.eyrie/cluster.env ~/.eyrie/node.env; do
    # shellcheck source=/dev/null
    if [[ -f $file ]]; then source "$file"; fi
done
set +a

# The head probes cloud metadata addresses unless ~/ray_bootstrap_config.yaml exists. `ray up`
# writes that file.
export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled  # else the opt-out itself is reported
export RAY_AUTH_MODE=token
# While no replica runs, this answers 503 for Eyrie. Without it, /health would wait for one.
export RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=eyrie.deploy.proxy.middlewares

# Ray opens /tmp/ray, with its sockets and logs, to all users. So that path becomes a link into a
# folder that only this user can enter. Another user's /tmp/ray stops the start.
close_ray_folder() (
    cd /tmp || exit
    if [[ -L ray && -O ray ]]; then exit; fi
    closed=$(mktemp -d ray.XXXXXX) || exit
    if [[ -e ray ]]; then mv ray "$closed"; else rm -f ray && mkdir "$closed/ray"; fi &&
        ln -sT "$closed/ray" ray
)
