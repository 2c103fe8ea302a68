# The GPU images, which share their one large layer. Build them from the repository's root:
#   --target trainer   jobs: CUDA, DeepSpeed, and vLLM for rollouts, traces and audits
#   --target server    model servers: vLLM
# The base's CUDA must be the one that torch is built for (cuda-toolkit in gpu-requirements.txt).
# It is a `devel` image because vLLM and DeepSpeed compile kernels when they start.
ARG BASE_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BASE_IMAGE} AS dependencies
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates g++ ibverbs-providers libnuma1 libseccomp2 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home refine
# Empty for pip's own index, whose torch is the build that vLLM's is made for.
ARG TORCH_INDEX_URL=
ENV PATH=/opt/venv/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:/usr/sbin:/usr/bin:/bin \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY images/gpu-requirements.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
    && pip install --no-deps -c /opt/requirements.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && grep -v '^deepspeed==' /opt/requirements.txt | pip install --no-deps -r /dev/stdin
# torch asks for the user's name, which a pod with another uid has no entry for.
ENV USER=refine VLLM_NO_USAGE_STATS=1
WORKDIR /home/refine
ENTRYPOINT ["refine"]
CMD ["--help"]

FROM dependencies AS wheel
COPY pyproject.toml README.md LICENSE /src/
COPY charts/refine-job /src/charts/refine-job
COPY refine_core /src/refine_core
RUN pip wheel --no-deps --wheel-dir /wheel /src

FROM dependencies AS server
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
USER 10001
ENV HOME=/home/refine

FROM dependencies AS trainer
RUN pip install --no-deps -c /opt/requirements.txt deepspeed
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
USER 10001
ENV HOME=/home/refine
