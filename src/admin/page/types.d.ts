// The parts of /status, /history and /requests that the page reads.

type Figure = number | null;
/** Money, as decimal digits with at least two after the point. */
type Amount = string;
type Quantiles = Record<"p50" | "p95" | "p99", Figure>;
type TargetName = "ttft" | "tpot" | "occupancy" | "cost" | "unserved" | "limited";
type Outcomes = Record<"completed" | "cancelled" | "failed" | "rejected", number>;
type Load = Record<"prefill_tokens" | "sequences" | "kv_tokens" | "cached_tokens", number>;

interface Verdict {
  state: "met" | "missed" | "spare" | "unknown";
  value: Figure;
  target: Figure;
  is_reference: boolean;
  percentile: Figure;
  tier: string | null;
  judged: number;
  late: number;
  why: string[];
}

interface Replica {
  name: string;
  zone: string | null;
  healthy: boolean;
  withdrawn: boolean;
  rotation: "in" | "ejected" | "trial";
  role: string;
  failures: number;
  slowness: number;
  ramp: number;
  problems: string[];
  ledger: Load;
  other_gateways: Load;
  foreign_sequences: Figure;
  sessions: { resident: number; survival_seconds: Figure } | null;
  reported: { kv_usage: Figure; waiting: Figure } | null;
  prefill_us_per_token: number;
  adapters: string[];
  last_failure: string | null;
  recent: { cache_hit_share: Figure; failures: Record<string, number> };
}

interface Need {
  load_ratio: Figure;
  replicas_wanted: number;
}

interface Pool extends Need {
  prefill: Need | null;
  tiers: { name: string | null; share: Figure; ttft: Verdict; tpot: Verdict; unserved: Verdict }[];
  model: string;
  tokenizer: { state: string; cause?: string };
  waiting: number;
  sessions: { resident: number; waiting: number };
  headroom: number;
  targets: Record<TargetName, Verdict>;
  recent: {
    requests_per_second: number;
    output_tokens_per_second: number;
    queue_ms: Quantiles;
    cache_hit_share: Figure;
  };
  replicas: Replica[];
}

interface Tenant {
  tier: string | null;
  tokens_per_second: Figure;
  burst_tokens: Figure;
  max_in_flight: Figure;
  requests_per_minute: Figure;
  in_flight: number;
  spend: { amount: Amount; per: "day" | "month" | null };
  budget: { amount: Amount; per: "day" | "month"; left: Amount } | null;
  recent: {
    requests: Outcomes;
    refusals: Record<string, number>;
    other_refusals: { cause: string; key_id: string | null; count: number }[];
    tokens_per_second: number;
    charged_tokens_per_second: number;
  };
}

interface Shard {
  cpu: number;
  driver: string;
  connections: number;
  recent: { cpu_share: number; events_per_second: number; loop_delay_ms: Quantiles };
}

interface OtherGateway {
  name: string;
  is_understood: boolean;
  pools: Record<string, { replicas: number; load: Load; has_waiters: boolean; is_overloaded: boolean }>;
}

interface Batch {
  id: string;
  tenant: string;
  model: string | null;
  status: string;
  expires_at: number;
  total: number;
  completed: number;
  failed: number;
  in_flight: number;
  held_by: string | null;
}

interface Status {
  version: string;
  name: string | null;
  summary: { state: Verdict["state"]; text: string; troubles: string[] };
  shards: Shard[];
  other_gateways: OtherGateway[];
  pools: Record<string, Pool>;
  tenants: Record<string, Tenant>;
  batches: { open: number; running: Batch[] } | null;
  recent: { seconds: number; overhead_ms: Quantiles };
}

/** A pool's figures at one moment, as shares of their targets. */
type Shares = Record<TargetName, Figure>;

interface Trends {
  points: Record<string, Shares | undefined>[];
}

/** A usage record. One of an older release has no `tries`. */
interface Ended {
  time: string;
  request_id: string;
  tenant: string | null;
  key_id: string | null;
  refused_by?: string;
  asked?: string;
  held_up?: Record<"pool" | "at" | "except", string>;
  model: string | null;
  outcome: keyof Outcomes;
  error_code: string | null;
  attempts: number;
  ttft_ms: Figure;
  tries?: { replica: string }[];
  story: string[];
}
