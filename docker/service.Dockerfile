# The HTTP front end. It has no torch.
FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/gradserve \
 && /opt/gradserve/bin/pip install --no-cache-dir "pip>=25.1" \
 && /opt/gradserve/bin/pip install --no-cache-dir --constraint constraints.txt --group service \
 && /opt/gradserve/bin/pip install --no-cache-dir --no-deps .

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home gradserve && install -d -o gradserve /blobs
COPY --from=build /opt/gradserve /opt/gradserve
ENV PATH=/opt/gradserve/bin:$PATH
USER gradserve
EXPOSE 8000
CMD ["gradserve", "api", "--host", "0.0.0.0"]
