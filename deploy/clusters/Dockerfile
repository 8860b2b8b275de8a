# The image for rayservice.yaml. It has never been built. From the root of the checkout:
#
#     docker build -f deploy/clusters/Dockerfile -t registry.example.com/eyrie:0.1.0 .
FROM python:3.12-slim

# Triton needs a C compiler, and KubeRay's probes need wget. torch's wheels bring CUDA 13, for which
# the nodes need NVIDIA's driver 580 or newer.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY eyrie /src/eyrie
COPY actors /src/actors
COPY cluster /src/cluster
COPY deploy /src/deploy
COPY models /src/models
RUN pip install --no-cache-dir --constraint /src/deploy/constraints.txt /src

# GKE mounts the driver here, and does not tell the loader. NVIDIA's container toolkit needs nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

RUN useradd --create-home --uid 1000 ray
USER 1000
ENV HOME=/home/ray
WORKDIR /home/ray
# Ray's head probes cloud metadata addresses, whatever its settings, unless this file exists.
RUN echo '{}' > "$HOME/ray_bootstrap_config.yaml"
