# The HTTP front end, the first start, `gradserve keys` and `gradserve doctor`. It has no torch.
ARG GRADSERVE_PYTHON_IMAGE=python:3.12-slim
FROM ${GRADSERVE_PYTHON_IMAGE}

# A new volume takes the owner and mode of its mount point.
# The base image has no bytecode, and a read-only root could keep none.
RUN groupadd --gid 10001 gradserve \
 && useradd --uid 10001 --gid 10001 --home-dir /scratch gradserve \
 && install -d /secrets \
 && install -d -o gradserve -g gradserve -m 750 /blobs /scratch /secrets/redis /secrets/keys \
 && python -m compileall -qq -x '/(site-packages|tests?)/' /usr/local/lib/python3.*

ENV PATH=/opt/gradserve/bin:$PATH
WORKDIR /source
COPY constraints.txt pyproject.toml ./
RUN python -m venv /opt/gradserve \
 && pip install --no-cache-dir "pip>=25.1" \
 && pip install --no-cache-dir --constraint constraints.txt --group service
COPY . .
RUN pip install --no-cache-dir --no-deps .

ENV HOME=/scratch TMPDIR=/scratch GRADSERVE_HOST=0.0.0.0
WORKDIR /
USER 10001:10001
EXPOSE 8000
CMD ["gradserve", "api"]
