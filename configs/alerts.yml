# Prometheus alert rules. They take their targets from the gateways' configuration, by way of
# /metrics, and expect a scrape job named `expediter`.
groups:
  - name: expediter-pools
    rules:
      - record: pool:expediter_target_misses:ratio_rate5m
        expr: |
          sum by (pool, tier, target) (rate(expediter_target_requests_total{result="missed"}[5m]))
            / sum by (pool, tier, target) (rate(expediter_target_requests_total[5m]))

      # Every pool has a headroom, even one whose names resolve to no replica.
      - alert: ExpediterPoolDown
        expr: max by (pool) (expediter_headroom_ratio) unless sum by (pool) (expediter_replica_up) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No replica of {{ $labels.pool }} is in rotation."

      # 14.4 times the 0.05% allowed spends 2% of a month's budget in an hour.
      - alert: ExpediterRequestsUnserved
        expr: |
          sum by (pool) (rate(expediter_unserved_total[5m]))
            / sum by (pool) (rate(expediter_requests_total[5m])) > 14.4 * 0.0005
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.pool }} fails or turns away {{ $value | humanizePercentage }} of its requests."

      - alert: ExpediterLatencyTargetMissed
        expr: |
          pool:expediter_target_misses:ratio_rate5m{target="ttft"} > 0.01
            or pool:expediter_target_misses:ratio_rate5m{target="tpot"} > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }} misses its {{ $labels.target }} target{{ with $labels.tier }} for {{ . }}{{ end }}. The live page says why."

      - alert: ExpediterClientsGiveUp
        expr: |
          sum by (pool) (rate(expediter_left_early_total[5m]))
            / sum by (pool) (rate(expediter_requests_total[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Many clients of {{ $labels.pool }} leave before any output."

      - alert: ExpediterReplicaOut
        expr: min by (pool, replica) (expediter_replica_up) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.replica }} is out of rotation."

      - alert: ExpediterHeadroomGone
        expr: avg by (pool) (expediter_replica_kv_usage_ratio) > 1 - max by (pool) (expediter_headroom_ratio)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }} has less KV memory free than its headroom."

      # Over a day, since every pool is dear at night.
      - alert: ExpediterCostAboveTarget
        expr: |
          max by (pool) (expediter_hourly_cost)
            / (sum by (pool) (rate(expediter_tokens_total{kind="output"}[1d])) * 3600 / 1e6)
            > max by (pool) (expediter_cost_target)
        for: 1d
        labels: { severity: info }
        annotations:
          summary: '{{ $labels.pool }} costs {{ $value | printf "%.2f" }} for a million output tokens.'

  - name: expediter-tenants
    rules:
      # Each gateway reports the whole budget, and what all of them have left of it.
      - alert: ExpediterBudgetLow
        expr: min by (tenant) (expediter_tenant_budget_left) / max by (tenant) (expediter_tenant_budget) < 0.2
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has {{ $value | humanizePercentage }} of its budget left."

  - name: expediter-gateways
    rules:
      - alert: ExpediterGatewayDown
        expr: up{job="expediter"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is down, or has a stuck shard."

      - alert: ExpediterUsageNotRecorded
        expr: |
          expediter_journal_healthy == 0
            or sum without (fate) (increase(expediter_journal_records_total{fate=~"dropped|refused"}[5m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot record usage."

      - alert: ExpediterJournalDiskFilling
        expr: |
          expediter_journal_disk_free_bytes < 0.1 * expediter_journal_disk_bytes
            or expediter_journal_disk_free_bytes < 0.5 * expediter_journal_disk_bytes
            and predict_linear(expediter_journal_disk_free_bytes[6h], 3 * 86400) < 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The journal's disk on {{ $labels.instance }} is nearly full, or will be within three days."

      - alert: ExpediterOverheadHigh
        expr: histogram_quantile(0.99, rate(expediter_overhead_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes over 10 ms at p99 to dispatch a request."

      - alert: ExpediterShardBusy
        expr: rate(expediter_shard_cpu_seconds_total[5m]) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The shard on CPU {{ $labels.cpu }} of {{ $labels.instance }} is over 80% busy."

      - alert: ExpediterRedisDegraded
        expr: expediter_redis_degraded == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot share quotas through Redis."

      - alert: ExpediterStateNotKept
        expr: expediter_state_healthy == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot store or share its keys and spend."

      - alert: ExpediterSignInKeysStale
        expr: expediter_sign_in_healthy == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot fetch the signing keys of the sign-in provider."

      # A prompt with media is always estimated.
      - alert: ExpediterPromptsEstimated
        expr: |
          sum by (instance) (rate(expediter_tokenizer_fallbacks_total{cause!="media"}[5m]))
            / sum by (instance) (rate(expediter_requests_total[5m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} estimates over 5% of prompts from their bytes."
