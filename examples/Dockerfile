# From the project's root: docker build -f examples/Dockerfile -t adapter-hub:0.3.0 .
# This file is linted, and its command is tested outside a container. The image itself has not been built.
FROM python:3.12-slim-bookworm

# Triton and the CPU kernel compile C at the first start. CUDA's libraries come with torch.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/adapter-hub hub

WORKDIR /src
COPY pyproject.toml README.md ./
COPY migrations migrations
COPY adapter_hub adapter_hub
# hadolint ignore=DL3013
RUN pip install --no-cache-dir '.[otel]'

# The catalog, downloaded bases and every cache lie under the home folder.
USER 10001
WORKDIR /var/lib/adapter-hub
VOLUME /var/lib/adapter-hub
ENV ADAPTER_HUB_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["adapter-hub"]
CMD ["serve"]
