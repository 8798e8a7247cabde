# One image for every node. NOT YET RUN. Build it from the repository's root:
#
#   docker build -f examples/kuberay/Dockerfile -t envfarm:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's health checks call wget.
RUN apt-get update && apt-get install -y --no-install-recommends \
      qemu-system-x86 qemu-utils e2fsprogs util-linux bubblewrap \
      mmdebstrap squashfs-tools buildah skopeo debian-archive-keyring git wget \
    && rm -rf /var/lib/apt/lists/*

# By name, so that keys and runs in the checkout stay out of the image.
WORKDIR /opt/envfarm
COPY pyproject.toml README.md LICENSE ./
COPY envfarm envfarm
COPY graders graders
COPY trainer trainer
COPY images images
COPY tasks tasks
COPY examples/kuberay/run.toml examples/kuberay/
RUN pip install --no-cache-dir '.[train,cluster]' 'ray[default]==2.61.0' s3fs
ENV RAY_USAGE_STATS_ENABLED=0
