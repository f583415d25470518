# A worker.
ARG PYTHON_VERSION=3.12
ARG GRADSERVE_PYTHON_IMAGE=python:${PYTHON_VERSION}-slim
FROM ${GRADSERVE_PYTHON_IMAGE}

# A new volume takes the owner and mode of its mount point.
# The base image has no bytecode, and a read-only root could keep none.
RUN groupadd --gid 10001 gradserve \
 && useradd --uid 10001 --gid 10001 --home-dir /scratch gradserve \
 && install -d /secrets \
 && install -d -o gradserve -g gradserve -m 750 /blobs /cache /scratch /secrets/redis \
 && python -m compileall -qq -x '/(site-packages|tests?)/' /usr/local/lib/python3.*

# A build of torch, such as cpu, cu126 or cu130, and an index with a folder for each. Empty is pip's own index.
ARG TORCH_FLAVOUR=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl

ENV PATH=/opt/gradserve/bin:$PATH
WORKDIR /source
COPY constraints.txt ./
# The pin on torch names no build, so every flavour meets it, and the next step leaves this one in place.
RUN python -m venv /opt/gradserve \
 && pip install --no-cache-dir "pip>=25.1" \
 && pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX/$TORCH_FLAVOUR"} torch
COPY . .
# Libraries compiled against torch, such as torchvision, must come in its flavour.
# Every flavour runs on the CPU, and pip's own index may have only one for CUDA.
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX/$TORCH_FLAVOUR"} \
      --requirement docker/requirements-extra.txt ".[server]" \
 && python -c "import torch; v = torch.__version__; assert '$TORCH_FLAVOUR' == 'cpu' or v.endswith('+$TORCH_FLAVOUR'), f'torch {v} is no $TORCH_FLAVOUR build: check TORCH_INDEX'"

ENV HOME=/scratch TMPDIR=/scratch
WORKDIR /
USER 10001:10001
CMD ["gradserve", "worker"]
