//! The `/metrics` page, under vLLM's names.

use super::replica::Replica;
use crate::engine::Sickness;

/// The size of a real replica's page once it has served requests.
const REAL_PAGE_BYTES: usize = 62_000;

struct Page(String);

pub(super) fn render(replica: &Replica) -> String {
    let settings = &replica.settings;
    let stats = replica.stats();
    let labels = format!(r#"engine="0",model_name="{}""#, escape(&settings.model));
    let mut page = Page(String::new());

    page.family("process_start_time_seconds", "Start time of the process since the Unix epoch.");
    page.0 += &format!("process_start_time_seconds {:?}\n", replica.start_time);

    for (name, help, value) in [
        ("vllm:num_requests_running", "Sequences in the batch.", stats.running as f64),
        ("vllm:num_requests_waiting", "Sequences waiting to run.", stats.waiting as f64),
        ("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", stats.kv_usage),
        ("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.", stats.prefix_queries as f64),
        ("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.", stats.prefix_hits as f64),
        (
            "vllm:external_prefix_cache_hits_total",
            "Tokens that came from another replica.",
            stats.fetched_tokens as f64,
        ),
        ("sim:leases", "Prefills that wait to be read.", replica.leases.count().max(stats.leases) as f64),
        (
            "vllm:nixl_num_kv_expired_reqs_total",
            "Prefills that nobody read in time.",
            replica.leases.lapsed.get() as f64,
        ),
        (
            "vllm:nixl_num_failed_transfers_total",
            "Prefills that could not be read.",
            replica.leases.failed_reads.get() as f64,
        ),
        ("vllm:num_preemptions_total", "Sequences that lost their blocks.", stats.preemptions as f64),
        ("vllm:prompt_tokens_total", "Prompt tokens processed.", stats.prompt_tokens as f64),
        ("vllm:generation_tokens_total", "Tokens generated.", stats.generation_tokens as f64),
        ("sim:aborts_total", "Sequences whose client left.", stats.aborted as f64),
        ("sim:lora_slot_hits_total", "Sequences that found their adapter resident.", stats.adapter_hits as f64),
        ("sim:lora_slot_loads_total", "Sequences that loaded their adapter.", stats.adapter_loads as f64),
        ("sim:busy_seconds_total", "Time spent in engine steps.", stats.busy.as_secs_f64()),
    ] {
        page.family(name, help);
        page.sample(name, &labels, value);
    }

    let name = "vllm:request_success_total";
    page.family(name, "Sequences that ran to their end.");
    page.sample(name, &format!(r#"{labels},finished_reason="length""#), stats.finished as f64);

    let name = "vllm:engine_sleep_state";
    let is_awake = replica.sickness() != Some(Sickness::Asleep);
    page.family(name, "Whether the engine is awake.");
    page.sample(name, &format!(r#"{labels},sleep_state="awake""#), is_awake.into());

    let name = "vllm:lora_requests_info";
    page.family(name, "The adapters in use. The series with the highest value, a timestamp, is current.");
    for (adapters, time) in replica.driver.iter().flat_map(|driver| driver.adapter_sets()) {
        // vLLM lists a running adapter as waiting too, and one that really waits nowhere.
        let slots = settings.max_loras;
        let list = escape(&adapters);
        let labels = format!(r#"max_lora="{slots}",running_lora_adapters="{list}",waiting_lora_adapters="{list}""#);
        page.sample(name, &labels, time);
    }

    let name = "vllm:cache_config_info";
    let block_size = settings.block_size;
    let tokens = settings.cache_tokens();
    let blocks = tokens / block_size;
    let sizes = format!(r#"block_size="{block_size}",kv_cache_size_tokens="{tokens}",num_gpu_blocks="{blocks}""#);
    page.family(name, "The KV cache's configuration.");
    page.sample(name, &format!(r#"{sizes},enable_prefix_caching="True",engine="0""#), 1.0);

    if settings.pad_metrics {
        page.pad(&labels);
    }
    page.0
}

impl Page {
    fn family(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        self.0 += &format!("{name}{{{labels}}} {value:?}\n");
    }

    /// The padding has vLLM's prefix, so that a scraper must look at it as it would at histograms.
    fn pad(&mut self, labels: &str) {
        let name = "vllm:simulated_padding";
        self.family(name, "Stands in for the histograms of a real replica.");
        let mut line = 0;
        while self.0.len() < REAL_PAGE_BYTES {
            self.sample(name, &format!(r#"{labels},line="{line}""#), 0.0);
            line += 1;
        }
    }
}

fn escape(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
