# One image for every node. NOT YET RUN. Build it from the repository's root:
#
#   docker build -f examples/kuberay/Dockerfile -t envfarm:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's health checks call wget.
RUN apt-get update && apt-get install -y --no-install-recommends \
      qemu-system-x86 qemu-utils e2fsprogs util-linux bubblewrap \
      mmdebstrap squashfs-tools buildah skopeo debian-archive-keyring git wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/envfarm
WORKDIR /opt/envfarm
RUN pip install --no-cache-dir '.[train,cluster]' 'ray[default]==2.61.0' s3fs
ENV RAY_USAGE_STATS_ENABLED=0
