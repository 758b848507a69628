# For ../compose.yaml. docs/monitoring.md shows how to scrape a real deployment.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tpu-discovery
    static_configs:
      - targets: ["demo:8400"]
