//! Reads the few series that we need from a replica's `/metrics`.
//!
//! Written by hand because prometheus-parse drops every name that has a colon, as vLLM's do.

use std::collections::BTreeMap;

use shard::vllm::Series;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricsPage {
    /// By rank. A data-parallel server has several.
    pub engines: BTreeMap<u32, EngineScrape>,
    /// A change means that the process has restarted.
    pub start_time: Option<f64>,
    /// `--max-loras`, which the engine tells only once an adapter has run.
    pub adapter_slots: Option<u32>,
    pub running_adapters: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct EngineScrape {
    pub running: Option<u64>,
    pub waiting: Option<u64>,
    /// The share of blocks that live requests hold. Cached blocks count as free.
    pub kv_usage: Option<f64>,
    pub kv_tokens: Option<u64>,
    pub block_size: Option<u32>,
    /// Falls only when the engine has restarted.
    pub prefix_queries: Option<u64>,
    pub prefix_hits: Option<u64>,
    /// Of the queries that missed, those that another engine or a store answered.
    pub external_hits: Option<u64>,
    pub has_nixl: bool,
    /// Prompt and generated tokens. While it rises, the engine is working.
    pub tokens_total: Option<u64>,
    pub is_asleep: bool,
    #[serde(skip)]
    summed_blocks: Option<u64>,
}

const MAX_ENGINES: u32 = 256;

impl MetricsPage {
    /// For a server that spreads requests over its engines by itself.
    pub fn merge_engines(&mut self) {
        let engines = std::mem::take(&mut self.engines).into_values().collect::<Vec<_>>();
        let Some(first) = engines.first() else { return };
        let sum = |figure: fn(&EngineScrape) -> Option<u64>| {
            engines.iter().try_fold(0u64, |sum, engine| Some(sum.saturating_add(figure(engine)?)))
        };
        let kv_usage: Option<f64> = engines.iter().map(|engine| engine.kv_usage).sum();
        let merged = EngineScrape {
            running: sum(|engine| engine.running),
            waiting: sum(|engine| engine.waiting),
            kv_usage: kv_usage.map(|usage| usage / engines.len() as f64),
            kv_tokens: sum(|engine| engine.kv_tokens),
            prefix_queries: sum(|engine| engine.prefix_queries),
            prefix_hits: sum(|engine| engine.prefix_hits),
            external_hits: sum(|engine| engine.external_hits),
            tokens_total: sum(|engine| engine.tokens_total),
            is_asleep: engines.iter().any(|engine| engine.is_asleep),
            ..first.clone()
        };
        self.engines.insert(0, merged);
    }

    fn handle_adapters(&mut self, sample: &SeriesSample) {
        let names = sample.label("running_lora_adapters").unwrap_or_default().split(',');
        self.running_adapters = names.filter(|name| !name.is_empty()).map(str::to_owned).collect();
        self.adapter_slots = sample.count("max_lora").and_then(|slots| slots.try_into().ok());
    }

    /// Older versions give only `num_gpu_blocks`, which is summed over the engines.
    fn fill_kv_tokens(&mut self) {
        let engines = self.engines.len() as u64;
        for engine in self.engines.values_mut() {
            let Some(summed_blocks) = engine.summed_blocks else { continue };
            let Some(block_size) = engine.block_size else { continue };
            let blocks = summed_blocks / engines;
            // A model without a KV cache, as most embedding models are, reports one block.
            if engine.kv_tokens.is_none() && blocks > 1 {
                engine.kv_tokens = blocks.checked_mul(block_size.into());
            }
        }
    }
}

impl EngineScrape {
    fn handle_sample(&mut self, series: Series, sample: &SeriesSample) {
        let count = sample.value as u64;
        match series {
            Series::Running => self.running = Some(count),
            Series::Waiting => self.waiting = Some(count),
            Series::KvUsage => self.kv_usage = Some(sample.value.min(1.0)),
            Series::PrefixQueries => self.prefix_queries = Some(count),
            Series::PrefixHits => self.prefix_hits = Some(count),
            Series::ExternalHits => self.external_hits = Some(count),
            Series::Nixl => self.has_nixl = true,
            Series::Tokens => self.tokens_total = Some(self.tokens_total.unwrap_or(0).wrapping_add(count)),
            Series::SleepState => {
                if sample.label("sleep_state") == Some("awake") && sample.value == 0.0 {
                    self.is_asleep = true;
                }
            }
            Series::CacheSize => {
                self.block_size = sample.count("block_size").and_then(|size| size.try_into().ok());
                self.kv_tokens = sample.count("kv_cache_size_tokens");
                self.summed_blocks = sample.count("num_gpu_blocks");
            }
            // That series is the whole server's.
            Series::Adapters => {}
        }
    }
}

pub fn parse(text: &str) -> MetricsPage {
    let mut page = MetricsPage::default();
    let mut adapters_as_of = 0.0;
    for line in lines(text) {
        if let Some(value) = line.strip_prefix("process_start_time_seconds ") {
            page.start_time = number(value);
        }
        let Some((series, sample)) = parse_line(line) else { continue };
        if matches!(series, Series::Adapters) {
            // The value is a time, and series of earlier times stay on the page.
            if sample.value >= adapters_as_of {
                adapters_as_of = sample.value;
                page.handle_adapters(&sample);
            }
            continue;
        }
        let rank = sample.label("engine").and_then(|rank| rank.parse().ok()).unwrap_or(0);
        if rank < MAX_ENGINES {
            page.engines.entry(rank).or_default().handle_sample(series, &sample);
        }
    }
    page.fill_kv_tokens();
    page
}

/// `None` for a series that we do not need, whose labels are then not read.
fn parse_line(line: &str) -> Option<(Series, SeriesSample<'_>)> {
    let line = line.strip_prefix(Series::PREFIX)?;
    let name_end = line.bytes().position(|byte| matches!(byte, b'{' | b' '))?;
    let (name, rest) = line.split_at(name_end);
    let series = Series::named(name)?;
    Some((series, SeriesSample::parse(rest)?))
}

/// A page has some six hundred, whose ends `str::lines` would find without SIMD.
fn lines(page: &str) -> impl Iterator<Item = &str> {
    let ends = memchr::memchr_iter(b'\n', page.as_bytes()).chain([page.len()]);
    let mut start = 0;
    ends.map(move |end| {
        let line = &page[start..end];
        start = end + 1;
        line.trim_ascii_end()
    })
}

struct SeriesSample<'a> {
    labels: Vec<(&'a str, &'a str)>,
    value: f64,
}

impl<'a> SeriesSample<'a> {
    /// Reads what follows a series' name. Label values stay escaped.
    fn parse(text: &'a str) -> Option<Self> {
        let mut labels = Vec::new();
        let Some(mut rest) = text.strip_prefix('{') else { return Some(Self { labels, value: number(text)? }) };
        loop {
            rest = rest.trim_start_matches([',', ' ']);
            if let Some(value) = rest.strip_prefix('}') {
                return Some(Self { labels, value: number(value)? });
            }
            let (name, quoted) = rest.split_once("=\"")?;
            let end = closing_quote(quoted)?;
            labels.push((name, &quoted[..end]));
            rest = &quoted[end + 1..];
        }
    }

    fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.iter().find(|(label, _)| *label == name).map(|(_, value)| *value)
    }

    /// An unset label reads "None".
    fn count(&self, name: &str) -> Option<u64> {
        self.label(name)?.parse().ok().filter(|count| *count > 0)
    }
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    for (index, byte) in text.bytes().enumerate() {
        if byte == b'"' && !is_escaped {
            return Some(index);
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    None
}

/// Bounded, so that sums of what replicas report cannot overflow.
fn number(text: &str) -> Option<f64> {
    text.split_whitespace().next()?.parse().ok().filter(|value| (0.0..1e15).contains(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_without_a_kv_cache_has_no_capacity() {
        let page = r#"vllm:cache_config_info{block_size="32",kv_cache_size_tokens="None",num_gpu_blocks="1"} 1.0"#;
        assert_eq!(parse(page).engines[&0].kv_tokens, None);
    }

    #[test]
    fn real_pages_are_read() {
        let busy = parse(include_str!("../../tests/captures/metrics-busy.response"));
        let engine = &busy.engines[&0];
        assert_eq!((engine.running, engine.waiting, engine.prefix_queries), (Some(6), Some(0), Some(4915)));
        assert_eq!((engine.kv_tokens, engine.block_size), (Some(11_648), Some(32)));
        assert_eq!((engine.tokens_total, engine.is_asleep), (Some(3_415 + 392), false));
        assert_eq!((engine.kv_usage, busy.start_time), (Some(0.04958677685950408), Some(1.798177721e9)));

        let rust_front_end = parse(include_str!("../../tests/captures/rust-frontend-metrics-idle.response"));
        let engine = &rust_front_end.engines[&0];
        assert_eq!((engine.running, engine.kv_tokens, engine.block_size), (Some(0), None, None));
    }

    #[test]
    fn only_the_newest_series_of_adapters_counts() {
        let series = |running, time| {
            format!("vllm:lora_requests_info{{max_lora=\"2\",running_lora_adapters=\"{running}\"}} {time}\n")
        };
        let scrape = parse(&[series("old", 1), series("a,b", 3), series("", 2)].concat());
        assert_eq!((scrape.adapter_slots, scrape.running_adapters), (Some(2), vec!["a".to_owned(), "b".to_owned()]));
    }

    #[test]
    fn odd_labels_and_values_are_read() {
        let page = r#"vllm:kv_cache_usage_perc{model_name="a,\"}\\",engine="1"} 0.5 1700000000
vllm:num_requests_running{engine="1"} NaN
vllm:cache_config_info{engine="0",block_size="16",num_gpu_blocks="200",kv_cache_size_tokens="None"} 1.0"#;
        let scrape = parse(page);
        assert_eq!((scrape.engines[&1].kv_usage, scrape.engines[&1].running), (Some(0.5), None));
        assert_eq!(scrape.engines[&0].kv_tokens, Some(1600));
        // A page that is cut short loses series, and keeps those that are whole.
        let first_end = page.find('\n').unwrap();
        let last_value = page.rfind("1.0").unwrap();
        for end in first_end..=last_value {
            let engines = parse(&page[..end]).engines;
            assert_eq!((engines.len(), engines[&1].kv_usage), (1, Some(0.5)), "{end}");
        }
    }
}
