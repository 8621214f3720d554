# From the repository's root:  docker build --file cluster/Dockerfile --tag zephon-prep:0.2.0 .
FROM python:3.14-slim

# KubeRay's health probes call wget. With `ray up`, the head sets up its workers with ssh and rsync.
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY zephon_prep /src/zephon_prep
# Every extra but litdata, which would install torch and CUDA. Tasks need neither.
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[ray,s3,gcs,hf,tokens,pandas]'

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
COPY jobs jobs
# Without HOME, `ray up` mounts ~/... under /root.
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0
