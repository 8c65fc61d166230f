# Runs on an NVIDIA GPU with `docker run --gpus all`, and on the CPU without.
# The container runtime mounts the driver, and pip installs the CUDA libraries with CuPy.
FROM python:3.15-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The versions are set in pyproject.toml.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[cuda13,plot]"

# Caches hold executable code, so /cache is the private home of one user.
RUN useradd --no-create-home --home-dir /cache --uid 10001 gpuclust \
    && install --directory --owner 10001 --mode 700 /cache \
    && install --directory --mode 1777 /data
ENV HOME=/cache
USER 10001
WORKDIR /data

# A `--user` who has not mounted a directory of their own on /cache gets a temporary home.
ENTRYPOINT ["sh", "-c", "[ -O \"$HOME\" ] || HOME=$(mktemp -d); exec gpuclust \"$@\"", "gpuclust"]
CMD ["--help"]
