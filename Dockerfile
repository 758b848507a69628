FROM python:3.11-slim AS build
WORKDIR /src
RUN python -m venv --without-pip /opt/venv
COPY requirements.txt ./
RUN pip --python /opt/venv/bin/python install --no-deps --require-hashes -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY clients/python/tpu_discovery clients/python/tpu_discovery
COPY service service
COPY launcher launcher
RUN pip --python /opt/venv/bin/python install --no-deps .

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
# On this address the service starts only with --identity, --token-file, --allow-network or --allow-unauthenticated.
ENV PATH=/opt/venv/bin:$PATH TPU_DISCOVERY_BIND=0.0.0.0:8400
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8400
ENTRYPOINT ["tpu-discovery"]
CMD ["serve"]
