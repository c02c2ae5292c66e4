# For `promtool test rules`. Each case has a series that must fire and one that must not.
rule_files: [alerts.yml]
tests:
  - name: Only a pool with no replica left is down
    interval: 1m
    input_series:
      - { series: 'expediter_headroom_ratio{pool="a"}', values: 0.1x5 }
      - { series: 'expediter_headroom_ratio{pool="b"}', values: 0.1x5 }
      - { series: 'expediter_headroom_ratio{pool="c"}', values: 0.1x5 }
      - { series: 'expediter_replica_up{pool="a",replica="1"}', values: 0x5 }
      - { series: 'expediter_replica_up{pool="b",replica="2"}', values: 0x5 }
      - { series: 'expediter_replica_up{pool="b",replica="3"}', values: 1x5 }
    alert_rule_test:
      - alertname: ExpediterPoolDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, pool: a }
            exp_annotations: { summary: "No replica of a is in rotation." }
          - exp_labels: { severity: critical, pool: c }
            exp_annotations: { summary: "No replica of c is in rotation." }

  - name: A few unserved requests are within the budget
    interval: 1m
    input_series:
      - { series: 'expediter_unserved_total{pool="a"}', values: 0+20x20 }
      - { series: 'expediter_requests_total{pool="a"}', values: 0+1000x20 }
      - { series: 'expediter_unserved_total{pool="b"}', values: 0+5x20 }
      - { series: 'expediter_requests_total{pool="b"}', values: 0+1000x20 }
    alert_rule_test:
      - alertname: ExpediterRequestsUnserved
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, pool: a }
            exp_annotations: { summary: "a fails or turns away 2% of its requests." }

  - name: TTFT is held at p99 and TPOT at p95
    interval: 1m
    input_series:
      - { series: 'expediter_target_requests_total{pool="a",target="ttft",result="met"}', values: 0+97x20 }
      - { series: 'expediter_target_requests_total{pool="a",target="ttft",result="missed"}', values: 0+3x20 }
      - { series: 'expediter_target_requests_total{pool="a",target="tpot",result="met"}', values: 0+97x20 }
      - { series: 'expediter_target_requests_total{pool="a",target="tpot",result="missed"}', values: 0+3x20 }
      - { series: 'expediter_target_requests_total{pool="b",target="tpot",result="met"}', values: 0+94x20 }
      - { series: 'expediter_target_requests_total{pool="b",target="tpot",result="missed"}', values: 0+6x20 }
    alert_rule_test:
      - alertname: ExpediterLatencyTargetMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a, target: ttft }
            exp_annotations: { summary: "a misses its ttft target. The live page says why." }
          - exp_labels: { severity: warning, pool: b, target: tpot }
            exp_annotations: { summary: "b misses its tpot target. The live page says why." }

  - name: A busy tier hides no miss of a small one, and clients that give up are noticed
    interval: 1m
    input_series:
      - { series: 'expediter_target_requests_total{pool="a",tier="busy",target="ttft",result="met"}', values: 0+9000x20 }
      - { series: 'expediter_target_requests_total{pool="a",tier="small",target="ttft",result="missed"}', values: 0+3x20 }
      - { series: 'expediter_requests_total{pool="b",outcome="cancelled"}', values: 0+10x20 }
      - { series: 'expediter_left_early_total{pool="b"}', values: 0+3x20 }
      - { series: 'expediter_state_healthy{instance="g"}', values: 1x5 0x15 }
      - { series: 'expediter_sign_in_healthy{instance="g"}', values: 1x2 0x18 }
    alert_rule_test:
      - alertname: ExpediterLatencyTargetMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a, tier: small, target: ttft }
            exp_annotations: { summary: "a misses its ttft target for small. The live page says why." }
      - alertname: ExpediterClientsGiveUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, pool: b }
            exp_annotations: { summary: "Many clients of b leave before any output." }
      - alertname: ExpediterStateNotKept
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g }
            exp_annotations: { summary: "g cannot store or share its keys and spend." }
      - alertname: ExpediterSignInKeysStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g }
            exp_annotations: { summary: "g cannot fetch the signing keys of the sign-in provider." }

  - name: A replica may restart in peace
    interval: 1m
    input_series:
      - { series: 'expediter_replica_up{pool="a",replica="r1"}', values: 0x20 }
      - { series: 'expediter_replica_up{pool="a",replica="r2"}', values: 1x10 0x10 }
    alert_rule_test:
      - alertname: ExpediterReplicaOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a, replica: r1 }
            exp_annotations: { summary: "r1 is out of rotation." }

  - name: Each pool is held to its own headroom
    interval: 1m
    input_series:
      - { series: 'expediter_replica_kv_usage_ratio{pool="a"}', values: 0.9x20 }
      - { series: 'expediter_headroom_ratio{pool="a"}', values: 0.15x20 }
      - { series: 'expediter_replica_kv_usage_ratio{pool="b"}', values: 0.9x20 }
      - { series: 'expediter_headroom_ratio{pool="b"}', values: 0.05x20 }
    alert_rule_test:
      - alertname: ExpediterHeadroomGone
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, pool: a }
            exp_annotations: { summary: "a has less KV memory free than its headroom." }

  - name: Cost counts the output of every gateway
    interval: 1m
    input_series:
      - { series: 'expediter_hourly_cost{pool="a"}', values: 6x1560 }
      - { series: 'expediter_cost_target{pool="a"}', values: 0.8x1560 }
      - { series: 'expediter_hourly_cost{pool="b"}', values: 6x1560 }
      - { series: 'expediter_cost_target{pool="b"}', values: 0.8x1560 }
      - { series: 'expediter_tokens_total{pool="a",kind="output",instance="g1"}', values: 0+100000x1560 }
      - { series: 'expediter_tokens_total{pool="b",kind="output",instance="g1"}', values: 0+100000x1560 }
      - { series: 'expediter_tokens_total{pool="b",kind="output",instance="g2"}', values: 0+100000x1560 }
    alert_rule_test:
      - alertname: ExpediterCostAboveTarget
        eval_time: 25h
        exp_alerts:
          - exp_labels: { severity: info, pool: a }
            exp_annotations: { summary: "a costs 1.00 for a million output tokens." }

  - name: Other jobs are not ours
    interval: 1m
    input_series:
      - { series: 'up{job="expediter",instance="g1"}', values: 0x5 }
      - { series: 'up{job="other",instance="x"}', values: 0x5 }
    alert_rule_test:
      - alertname: ExpediterGatewayDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: expediter, instance: g1 }
            exp_annotations: { summary: "g1 is down, or has a stuck shard." }

  - name: A failing disk or a lost record is urgent
    interval: 1m
    input_series:
      - { series: 'expediter_journal_healthy{instance="g1"}', values: 0x5 }
      - { series: 'expediter_journal_records_total{instance="g2",fate="dropped"}', values: 0+1x5 }
      - { series: 'expediter_journal_records_total{instance="g3",fate="written"}', values: 0+1x5 }
    alert_rule_test:
      - alertname: ExpediterUsageNotRecorded
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: g1 }
            exp_annotations: { summary: "g1 cannot record usage." }
          - exp_labels: { severity: critical, instance: g2 }
            exp_annotations: { summary: "g2 cannot record usage." }

  - name: A journal's disk that is nearly full or is filling fast alerts, and one that is steady does not
    interval: 5m
    input_series:
      - { series: 'expediter_journal_disk_bytes{instance="low"}', values: 1000x12 }
      - { series: 'expediter_journal_disk_free_bytes{instance="low"}', values: 90x12 }
      - { series: 'expediter_journal_disk_bytes{instance="fast"}', values: 1000x12 }
      - { series: 'expediter_journal_disk_free_bytes{instance="fast"}', values: 400-1x12 }
      - { series: 'expediter_journal_disk_bytes{instance="steady"}', values: 1000x12 }
      - { series: 'expediter_journal_disk_free_bytes{instance="steady"}', values: 400-0.1x12 }
    alert_rule_test:
      - alertname: ExpediterJournalDiskFilling
        eval_time: 1h
        exp_alerts:
          - exp_labels: { severity: warning, instance: low }
            exp_annotations: { summary: "The journal's disk on low is nearly full, or will be within three days." }
          - exp_labels: { severity: warning, instance: fast }
            exp_annotations: { summary: "The journal's disk on fast is nearly full, or will be within three days." }

  - name: Overhead is held at p99
    interval: 1m
    input_series:
      - { series: 'expediter_overhead_seconds_bucket{instance="g1",le="0.01"}', values: 0+980x20 }
      - { series: 'expediter_overhead_seconds_bucket{instance="g1",le="0.025"}', values: 0+1000x20 }
      - { series: 'expediter_overhead_seconds_bucket{instance="g1",le="+Inf"}', values: 0+1000x20 }
      - { series: 'expediter_overhead_seconds_bucket{instance="g2",le="0.01"}', values: 0+995x20 }
      - { series: 'expediter_overhead_seconds_bucket{instance="g2",le="0.025"}', values: 0+1000x20 }
      - { series: 'expediter_overhead_seconds_bucket{instance="g2",le="+Inf"}', values: 0+1000x20 }
    alert_rule_test:
      - alertname: ExpediterOverheadHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g1 }
            exp_annotations: { summary: "g1 takes over 10 ms at p99 to dispatch a request." }

  - name: One busy shard is enough
    interval: 1m
    input_series:
      - { series: 'expediter_shard_cpu_seconds_total{instance="g1",cpu="1"}', values: 0+55x25 }
      - { series: 'expediter_shard_cpu_seconds_total{instance="g1",cpu="2"}', values: 0+30x25 }
    alert_rule_test:
      - alertname: ExpediterShardBusy
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g1, cpu: "1" }
            exp_annotations: { summary: "The shard on CPU 1 of g1 is over 80% busy." }

  - name: A brief failover of Redis passes
    interval: 1m
    input_series:
      - { series: 'expediter_redis_degraded{instance="g1"}', values: 1x5 }
      - { series: 'expediter_redis_degraded{instance="g2"}', values: 0x3 1 1 }
    alert_rule_test:
      - alertname: ExpediterRedisDegraded
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g1 }
            exp_annotations: { summary: "g1 cannot share quotas through Redis." }

  - name: Media is no reason for an alert
    interval: 1m
    input_series:
      - { series: 'expediter_tokenizer_fallbacks_total{instance="g1",cause="workers_busy"}', values: 0+10x25 }
      - { series: 'expediter_requests_total{instance="g1"}', values: 0+100x25 }
      - { series: 'expediter_tokenizer_fallbacks_total{instance="g2",cause="media"}', values: 0+10x25 }
      - { series: 'expediter_requests_total{instance="g2"}', values: 0+100x25 }
    alert_rule_test:
      - alertname: ExpediterPromptsEstimated
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: g1 }
            exp_annotations: { summary: "g1 estimates over 5% of prompts from their bytes." }

  - name: A budget warns once for all gateways before it is spent, and a budget of nothing never does
    interval: 1m
    input_series:
      - { series: 'expediter_tenant_budget{instance="g1",tenant="low"}', values: 100x5 }
      - { series: 'expediter_tenant_budget_left{instance="g1",tenant="low"}', values: 30 25 19 17 15 }
      - { series: 'expediter_tenant_budget{instance="g2",tenant="low"}', values: 100x5 }
      - { series: 'expediter_tenant_budget_left{instance="g2",tenant="low"}', values: 30 25 19 17 16 }
      - { series: 'expediter_tenant_budget{instance="g1",tenant="ample"}', values: 100x5 }
      - { series: 'expediter_tenant_budget_left{instance="g1",tenant="ample"}', values: 21x5 }
      - { series: 'expediter_tenant_budget{instance="g1",tenant="paused"}', values: 0x5 }
      - { series: 'expediter_tenant_budget_left{instance="g1",tenant="paused"}', values: 0x5 }
    alert_rule_test:
      - alertname: ExpediterBudgetLow
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, tenant: low }
            exp_annotations: { summary: "low has 15% of its budget left." }
