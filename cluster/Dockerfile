# From the repository's root: docker build -f cluster/Dockerfile -t REGISTRY/univ-ray:latest .
# torch's wheels bring CUDA with them, so one image serves the head and both kinds of worker.
FROM python:3.11-slim

# `ray up` copies files with rsync, KubeRay's health checks use wget, and torch.compile g++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch needs driver 580 and has no V100 kernels. 2.14 is the last with a CUDA 12 build.
# For Blackwell GPUs, add `--build-arg CUDA=cu130`.
ARG CUDA=cu126
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/${CUDA} \
    torch==2.14.1 torchvision==0.29.1

WORKDIR /opt/univ-ray
COPY . .
# The head's autoscaler and MLflow need the clouds' own clients. Ray's version is kuberay.yaml's.
RUN pip install --no-cache-dir '.[huggingface]' ray==2.61.0 \
    cryptography google-api-python-client google-cloud-storage

ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true RAY_AUTH_MODE=token
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
