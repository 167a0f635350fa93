# One image for every Ray pod. From the repository's root:
#
#   docker build --file k8s/Dockerfile --tag qwen2vl-serve:0.1.0 .
#
# docs/deployment.md lists the build arguments.

# 1 compiles the flash-attn package.
ARG FLASH_ATTN=0
# Supplies nvcc for that. Its CUDA must be the one that torch was built with.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu22.04

FROM python:3.11-slim-bookworm AS torch
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# Triton's launcher and the CPU kernels are compiled at run time, and KubeRay's default probes run wget.
# PDFium needs the fonts for Chinese, Japanese and Korean text in a PDF that does not embed its own.
# Debian keeps only the newest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-noto-cjk g++ wget \
    && rm -rf /var/lib/apt/lists/*
COPY scripts/tested-versions.txt /opt/qwen2vl/tested-versions.txt
# PyPI's torch brings the CUDA libraries, so the node supplies only the driver.
ARG TORCH_INDEX=https://pypi.org/simple
# hadolint ignore=DL3013
RUN pip install --constraint /opt/qwen2vl/tested-versions.txt --extra-index-url "$TORCH_INDEX" torch

FROM ${CUDA_IMAGE} AS cuda

FROM torch AS flash-attn-wheel
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*
# Each compiler job takes several GB of memory.
ARG MAX_JOBS=4
# hadolint ignore=DL3013
RUN pip install --constraint /opt/qwen2vl/tested-versions.txt ninja numpy packaging psutil wheel \
    && CUDA_HOME=/usr/local/cuda MAX_JOBS="$MAX_JOBS" \
    pip wheel --no-build-isolation --no-deps --wheel-dir /wheels "flash-attn>=2.8.3,<3"

FROM torch AS flash-attn-0

FROM torch AS flash-attn-1
RUN --mount=from=flash-attn-wheel,source=/wheels,target=/wheels \
    pip install --constraint /opt/qwen2vl/tested-versions.txt /wheels/*.whl

# hadolint ignore=DL3006
FROM flash-attn-${FLASH_ATTN}
COPY pyproject.toml README.md LICENSE /opt/qwen2vl/source/
COPY engine /opt/qwen2vl/source/engine
COPY deployments /opt/qwen2vl/source/deployments
COPY scripts/demo_model/checkpoint /opt/qwen2vl/demo-model
# Ray asks the cloud metadata addresses which cloud it is on, unless it finds ray_bootstrap_config.yaml in HOME.
# hadolint ignore=DL3013
RUN pip install --constraint /opt/qwen2vl/tested-versions.txt "/opt/qwen2vl/source[batch]" \
    && chmod -R a+rX /opt/qwen2vl \
    && useradd --uid 1000 --create-home ray \
    && echo '{}' >/home/ray/ray_bootstrap_config.yaml \
    && install --directory --owner ray --group ray /models

# Some clouds mount the driver under /usr/local/nvidia, and leave finding it to the image.
ENV HOME=/home/ray \
    HF_HOME=/models \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000:1000
WORKDIR /home/ray
EXPOSE 3000
# KubeRay replaces this with `ray start`.
CMD ["qwen2vl", "serve", "--hostname", "0.0.0.0"]
