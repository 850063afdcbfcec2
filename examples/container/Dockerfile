# A server that starts offline and writes nothing. Build it from the root of a checkout: see docs/operations.md.
FROM python:3.12-slim

COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /source/
COPY ultra_infer /source/ultra_infer
COPY backends /source/backends
RUN pip install --no-cache-dir '/source[grpc]'

RUN useradd --uid 1000 --home-dir /app --create-home server
USER 1000
WORKDIR /app
COPY examples/container/classify.yaml /app/

# Both caches are in the image: ours, and the downloads of the hub's client.
ENV ULTRA_INFER_CACHE=/app/cache HF_HUB_CACHE=/app/hub
RUN ultra-infer prepare classify.yaml
ENV HF_HUB_OFFLINE=1

EXPOSE 8000 8001
HEALTHCHECK --start-period=60s CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/v2/health/ready')"]
CMD ["ultra-infer", "serve", "classify.yaml", "--no-rebuild", "--host", "0.0.0.0", "--port", "8000", "--grpc-port", "8001"]
