# The demo, and a Prometheus that watches it: docker compose -f deploy/compose.yaml up --build
name: tpu-discovery

services:
  demo:
    build: ..
    # The container listens on all its addresses. What keeps it private is the 127.0.0.1 below.
    command: [serve, --demo, --allow-unauthenticated]
    ports:
      - "127.0.0.1:8400:8400"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    image: prom/prometheus:v2.42.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    depends_on: [demo]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/tpu-discovery/alerts.yml:/etc/prometheus/alerts.yml:ro
      - samples:/prometheus
    ports:
      - "127.0.0.1:9090:9090"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  samples:
