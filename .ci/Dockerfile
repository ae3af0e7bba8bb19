# rlkit for NVIDIA GPUs. This image has never been built or run.
#
#   docker build -f .ci/Dockerfile -t rlkit .
#   docker run --rm --gpus all --shm-size 8g -v rlkit:/home/rlkit rlkit grpo --config gpu
#
# PyPI's torch brings the CUDA libraries. The host needs a driver for them, and the NVIDIA Container Toolkit.
FROM python:3.12-slim

# Triton compiles a launcher for each kernel at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=data,lora,report,server
COPY setup.py pyproject.toml README.md LICENSE /src/
COPY rlkit /src/rlkit
COPY sota-implementations /src/sota-implementations
RUN pip install --no-cache-dir "/src[${EXTRAS}]"

# The home folder holds the runs and the hub's cache.
RUN useradd --create-home rlkit
USER rlkit
WORKDIR /home/rlkit
ENTRYPOINT ["rlkit"]
