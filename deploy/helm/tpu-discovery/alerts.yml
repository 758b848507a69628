# Severity "critical" is meant to page, and "warning" to open a ticket.
# One job is one deployment. Its replicas each list every scope, so a scope gets one alert, not one a replica.
# Queued resources, node pools and notices are auxiliary: TPUs resolve without them, so they never page.
# Helm reads no file outside a chart, so this one lives there. deploy/prometheus/alerts.yml is a link to it.
groups:
  - name: tpu-discovery
    rules:
      - alert: TpuDiscoveryDown
        expr: |
          max by (job) (up{job=~".*tpu-discovery.*"}) == 0
          or absent(up{job=~".*tpu-discovery.*"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of tpu-discovery can be scraped.
          runbook: docs/monitoring.md#tpudiscoverydown

      - alert: TpuDiscoveryListingDenied
        expr: |
          count by (job, scope) (
            tpu_discovery_listing_fresh{scope!~"(queued-resources|notices):.*|projects/.*/clusters/.*"} == 0
            and on (job, instance, scope)
            rate(tpu_discovery_upstream_errors_total{code="upstream_denied"}[5m]) > 0
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The service is not allowed to list {{ $labels.scope }}."
          runbook: docs/monitoring.md#tpudiscoverylistingdenied

      - alert: TpuDiscoveryListingStale
        expr: |
          count by (job, scope) (
            tpu_discovery_listing_fresh{scope!~"(queued-resources|notices):.*|projects/.*/clusters/.*"} == 0
            and tpu_discovery_listing_usable == 1
            unless on (job, instance, scope)
            rate(tpu_discovery_upstream_errors_total{code="upstream_denied"}[5m]) > 0
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.scope }} is served from an old listing on {{ $value }} replica(s)."
          runbook: docs/monitoring.md#tpudiscoverylistingstale

      - alert: TpuDiscoveryListingExpired
        expr: |
          count by (job, scope) (
            tpu_discovery_listing_usable{scope!~"(queued-resources|notices):.*|projects/.*/clusters/.*"} == 0
            unless on (job, instance, scope)
            rate(tpu_discovery_upstream_errors_total{code="upstream_denied"}[5m]) > 0
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.scope }} has no listing to serve on {{ $value }} replica(s)."
          runbook: docs/monitoring.md#tpudiscoverylistingexpired

      - alert: TpuDiscoveryAuxiliaryListingFailing
        expr: |
          count by (job, scope) (
            tpu_discovery_listing_fresh{scope=~"queued-resources:.*|projects/.*/clusters/.*"} == 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.scope }} cannot be listed. TPUs still resolve by their own names."
          runbook: docs/monitoring.md#tpudiscoveryauxiliarylistingfailing

      - alert: TpuDiscoveryNoticesFailing
        expr: count by (job, scope) (tpu_discovery_listing_fresh{scope=~"notices:.*"} == 0)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.scope }} cannot be listed, so maintenance and planned ends may go unseen."
          runbook: docs/monitoring.md#tpudiscoverynoticesfailing

      # The lasting causes of a 503 page through the alerts above.
      - alert: TpuDiscoveryErrors
        expr: |
          (
            sum by (job) (rate(tpu_discovery_requests_total{route!~"/healthz?|/readyz?|/metrics", status=~"5.."}[5m]))
            > 0.02
          )
          / sum by (job) (rate(tpu_discovery_requests_total{route!~"/healthz?|/readyz?|/metrics"}[5m]))
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx."
          runbook: docs/monitoring.md#tpudiscoveryerrors

      # The window is shorter than "for", so one burst does not fire.
      - alert: TpuDiscoveryRefusingRequests
        expr: sum by (job, instance) (rate(tpu_discovery_requests_total{status="429"}[3m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests with 429."
          runbook: docs/monitoring.md#tpudiscoveryrefusingrequests

      # Errors are left out: a 404 or 410 waits up to a second for an early refresh, by design.
      - alert: TpuDiscoverySlow
        expr: |
          histogram_quantile(0.95, sum by (job, instance, le) (rate(
            tpu_discovery_request_duration_seconds_bucket{route!~"/healthz?|/readyz?|/metrics", status=~"200|304"}[5m]
          ))) > 0.5
          and sum by (job, instance) (rate(
            tpu_discovery_requests_total{route!~"/healthz?|/readyz?|/metrics", status=~"200|304"}[5m]
          )) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One answer in 20 from {{ $labels.instance }} takes over half a second."
          runbook: docs/monitoring.md#tpudiscoveryslow

      - alert: TpuDiscoveryWaitersNearLimit
        expr: tpu_discovery_waiters / tpu_discovery_max_waiters > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of the waiters that it may."
          runbook: docs/monitoring.md#tpudiscoverywaitersnearlimit

      - alert: TpuDiscoveryCopyFailing
        expr: max by (job, instance) (tpu_discovery_copy_failing) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot save its listings to disk."
          runbook: docs/monitoring.md#tpudiscoverycopyfailing

      - alert: TpuDiscoveryHistoryFailing
        expr: max by (job, instance) (tpu_discovery_history_failing) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot save its events."
          runbook: docs/monitoring.md#tpudiscoveryhistoryfailing

      - alert: TpuDiscoverySigningKeysMissing
        expr: count by (job, issuer) (tpu_discovery_signing_keys_loaded == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Tokens from {{ $labels.issuer }} cannot be checked on {{ $value }} replica(s)."
          runbook: docs/monitoring.md#tpudiscoverysigningkeysmissing

      - alert: TpuDiscoverySigningKeysFailing
        expr: |
          count by (job, issuer) (
            tpu_discovery_signing_keys_failing == 1 and tpu_discovery_signing_keys_loaded > 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The signing keys of {{ $labels.issuer }} cannot be refreshed on {{ $value }} replica(s)."
          runbook: docs/monitoring.md#tpudiscoverysigningkeysfailing

  # These are about the TPUs, not the service. Every replica reports each TPU, so each rule merges the replicas.
  - name: tpu-fleet
    rules:
      - alert: TpuMaintenanceSoon
        expr: |
          min by (job, tpu, source, project, zone, tpu_namespace, uid) (
            tpu_discovery_tpu_maintenance_start_timestamp_seconds
          ) < time() + 86400
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tpu }} has maintenance from {{ $value | humanizeTimestamp }}."
          runbook: docs/monitoring.md#tpumaintenancesoon

      - alert: TpuEndsSoon
        expr: |
          min by (job, tpu, source, project, zone, tpu_namespace, uid) (
            tpu_discovery_tpu_planned_end_timestamp_seconds
          ) < time() + 86400
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tpu }} ends at {{ $value | humanizeTimestamp }}."
          runbook: docs/monitoring.md#tpuendssoon

      - alert: TpuUnhealthy
        expr: max by (job, tpu, source, project, zone, tpu_namespace, uid) (tpu_discovery_tpu_unhealthy)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tpu }} has been unhealthy for half an hour."
          runbook: docs/monitoring.md#tpuunhealthy

      - alert: TpuQueuedResourceDead
        expr: max by (job, queued_resource, project, zone, state) (tpu_discovery_queued_resource_dead)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.queued_resource }} is {{ $labels.state }}, and holds quota until it is deleted."
          runbook: docs/monitoring.md#tpuqueuedresourcedead
