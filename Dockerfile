# Refine on a CPU: jobs, DeepSpeed, and model servers with the `transformers` engine.
# BASE_IMAGE needs python3 (3.11 or newer) with venv, and bubblewrap or apt-get.
ARG BASE_IMAGE=python:3.11-slim-bookworm

# A stage of its own, so that only a changed list of packages installs them again.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python3 -c "import tomllib; p = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
e = p['optional-dependencies']; \
print(*p['dependencies'], *e['cluster'], *e['deepspeed'], *e['qlora'], *e['serve'], *e['trackers'], sep='\n')" \
    > /requirements.txt

FROM ${BASE_IMAGE}
RUN command -v bwrap || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends bubblewrap libseccomp2 \
    && rm -rf /var/lib/apt/lists/*; }
# Empty for pip's own index, whose torch is a CUDA build of several GB.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY constraints.txt /opt/
COPY --from=requirements /requirements.txt /opt/
RUN python3 -m venv /opt/venv \
    && pip install --no-deps -c /opt/constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && pip install -c /opt/constraints.txt -r /opt/requirements.txt \
    && useradd --uid 10001 --create-home refine

COPY pyproject.toml README.md LICENSE /src/
COPY charts/refine-job /src/charts/refine-job
COPY refine_core /src/refine_core
RUN pip install --no-deps /src && rm -r /src && pip check

USER 10001
WORKDIR /home/refine
# torch asks for the user's name, which a pod with another uid has no entry for.
ENV HOME=/home/refine USER=refine
ENTRYPOINT ["refine"]
CMD ["--help"]
