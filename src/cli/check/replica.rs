//! What the gateway needs of each replica.

use std::time::Duration;

use futures_util::future::join_all;
use scheduler::blocks::BLOCK_TOKENS;
use scheduler::engine::Role;
use serde_json::{Value, json};
use shard::prompt::Tokenizer;
use shard::vllm::OLDEST_VERSION;
use shard::wire::json::Object;

use super::{CheckReport, Findings, schema};
use crate::config::usage::Price;
use crate::config::{Config, PollerConfig, PoolConfig, ReplicaConfig, Timeout};
use crate::fleet::identity::Identity;
use crate::fleet::members::{self, Addresses};
use crate::fleet::probe::{Access, ModelCard, ProbeError, Prober};
use crate::fleet::tokenizer_source;
use crate::fleet::{FleetSettings, cache_size, scrape};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Digits after white space, and text outside ASCII, are where tokenizers differ.
const SAMPLE: &str = "Steps:\n\n1. Wash  12 jars.\n\n2. Dry them: naïve, 東京, 🦀.";

pub async fn check_pool(report: &mut CheckReport, config: &Config, name: &str, pool: &PoolConfig, may_infer: bool) {
    let mut findings = Findings::default();
    let poller = PollerConfig { timeout: Timeout(TIMEOUT), ..config.poller };
    let pools = [(name.to_owned(), pool.clone())].into();
    let settings = FleetSettings { pools: &pools, poller, ..FleetSettings::of(config) };
    let addresses = members::look_up(settings, &Addresses::new()).await;
    for (url, _) in addresses.iter().filter(|(_, ips)| ips.is_empty()) {
        findings.problem(format_args!("no address was found for {url}"), "correct the name, or its DNS records");
    }
    // The file's check has said what is wrong with the pool's `ca_file`.
    let Ok(access) = Access::to(pool) else { return };
    let specs = match members::specs(settings, pool, &access, &addresses) {
        Ok(specs) => specs,
        Err(error) => {
            findings.problem(format_args!("{error:#}"), "correct the pool's `replicas`");
            Vec::new()
        }
    };
    let listings = join_all(specs.iter().map(|spec| spec.prober.models())).await;
    let mut cards = listings.iter().flatten().flatten();
    let root = cards.find(|card| card.id == pool.model).and_then(|card| card.root.clone());
    let identities =
        join_all(specs.iter().map(async |spec| Identity::ask(&spec.prober).await.unwrap_or_default())).await;
    let kind = identities.iter().find_map(|identity| identity.kind);
    let generates = kind.is_none_or(|kind| kind == "generate");
    let tokenizer = tokenizer(&mut findings, pool, root, generates).await;
    if let Some(price) = config.usage.prices.pools.get(name)
        && let Some(kind) = kind
    {
        check_price(&mut findings, price, kind);
    }
    report.print(format_args!("Pool {name}"), findings);

    let checks = specs.iter().zip(listings).zip(identities).map(|((spec, listing), identity)| {
        let findings = Findings::default();
        let check = ReplicaCheck { pool, config: &spec.config, prober: &spec.prober, identity, findings };
        check.run(listing, tokenizer.as_deref(), may_infer)
    });
    for (spec, findings) in specs.iter().zip(join_all(checks).await) {
        report.print(format_args!("Replica {}", spec.name()), findings);
    }
}

fn check_price(findings: &mut Findings, price: &Price, kind: &str) {
    let needed = match kind {
        "generate" => vec![("input", price.input), ("output", price.output)],
        "transcribe" => vec![("audio_second", price.audio_second.or(price.input))],
        _ => vec![("input", price.input)],
    };
    for (key, amount) in needed {
        if amount.is_none() {
            findings
                .warning(format_args!("its price has no `{key}`, so some bills will be blank"), "add one, if only 0");
        }
    }
}

async fn tokenizer(
    findings: &mut Findings,
    pool: &PoolConfig,
    root: Option<String>,
    chats: bool,
) -> Option<std::sync::Arc<Tokenizer>> {
    let fix = "set `tokenizer` to a hub id or a folder, and HF_TOKEN for a gated model";
    match tokenizer_source::load_first(&tokenizer_source::sources(pool, root), pool.chat_template.clone()).await {
        Ok((source, tokenizer)) => {
            match tokenizer.template_problem() {
                Some(cause) if chats => {
                    findings.warning(format_args!("chat prompts will be estimated: {cause}"), "set `chat_template`")
                }
                _ => findings.fine(format_args!("the tokenizer `{source}` loads")),
            }
            return Some(tokenizer);
        }
        Err(error) if pool.tokenizer.is_some() => findings.problem(error, fix),
        Err(error) => findings.warning(format_args!("prompts will be estimated from their bytes: {error}"), fix),
    }
    None
}

struct ReplicaCheck<'a> {
    pool: &'a PoolConfig,
    config: &'a ReplicaConfig,
    prober: &'a Prober,
    identity: Identity,
    findings: Findings,
}

impl ReplicaCheck<'_> {
    async fn run(
        mut self,
        listing: Result<Vec<ModelCard>, ProbeError>,
        tokenizer: Option<&Tokenizer>,
        may_infer: bool,
    ) -> Findings {
        if let Err(error) = self.prober.health().await {
            self.findings
                .problem(format_args!("/health: {error}"), "start the replica, or correct its URL or `ca_file`");
        } else if self.serves_model(listing) {
            self.check_version();
            self.check_fields().await;
            let generates = self.identity.kind.is_none_or(|kind| kind == "generate");
            if generates {
                self.check_cache().await;
            }
            if let Some(tokenizer) = tokenizer {
                self.compare_tokens(tokenizer).await;
            }
            if may_infer && generates {
                self.check_hit_counts().await;
            }
            if !self.pool.adapters.is_empty() {
                self.check_adapter_loading().await;
            }
        }
        self.findings
    }

    fn serves_model(&mut self, listing: Result<Vec<ModelCard>, ProbeError>) -> bool {
        let model = &self.pool.model;
        match listing {
            Ok(cards) if cards.iter().any(|card| card.id == *model) => {
                self.findings.fine(format_args!("it serves `{model}`"));
                return true;
            }
            Ok(cards) => self.findings.problem(
                format_args!(
                    "it does not serve `{model}`, but {:?}",
                    Vec::from_iter(cards.iter().take(8).map(|card| &card.id))
                ),
                "correct the pool's `model`, or give vLLM --served-model-name",
            ),
            Err(ProbeError::Status(401, _)) => {
                self.findings.problem("it wants another key", "set the pool's `api_key_env` or `api_key_file`")
            }
            Err(error) => self
                .findings
                .problem(format_args!("/v1/models: {error}"), "make sure that the URL leads to vLLM itself"),
        }
        false
    }

    fn check_version(&mut self) {
        let Some(version) = &self.identity.version else { return };
        let (major, minor) = OLDEST_VERSION;
        if self.identity.is_older_than(OLDEST_VERSION) {
            let what = format!("it runs vLLM {version}, and the oldest that we support is {major}.{minor}");
            self.findings
                .warning(what, "upgrade vLLM; it ignores `cache_salt` on /v1/messages, so tenants are refused there");
        } else {
            self.findings.fine(format_args!("it runs vLLM {version}"));
        }
    }

    /// A replica may have its schemas switched off.
    async fn check_fields(&mut self) {
        let Ok((_, page)) = self.prober.get(shard::vllm::path::OPENAPI).await else { return };
        let openapi = serde_json::from_slice(&page).unwrap_or_default();
        let unknown = Vec::from_iter(schema::unclassed_fields(&openapi));
        if !unknown.is_empty() {
            let what = format!("its requests have fields whose cost this release does not know: {unknown:?}");
            self.findings.warning(what, "upgrade Expediter; until then, text in them is billed but not reserved");
        }
    }

    /// A replica shows its connector only by the metrics that come with it.
    fn check_role(&mut self, engine: &scrape::EngineScrape) {
        let is_split = self.pool.members().any(|replica| replica.role == Role::Prefill);
        if !is_split {
            return;
        }
        let kv_role = if self.config.role == Role::Prefill { "kv_producer" } else { "kv_consumer" };
        let fix =
            format!(r#"give vLLM --kv-transfer-config '{{"kv_connector":"NixlConnector","kv_role":"{kv_role}"}}'"#);
        if engine.has_nixl {
            self.findings.fine("it runs NixlConnector");
        } else if engine.running.is_some() {
            self.findings.problem("its pool has prefill replicas, and it shows no sign of NixlConnector", fix);
        } else {
            self.findings.warning("without its metrics, there is no telling whether it runs NixlConnector", fix);
        }
    }

    async fn check_cache(&mut self) {
        let page = match self.prober.get(shard::vllm::path::METRICS).await {
            Ok((_, page)) => String::from_utf8_lossy(&page).into_owned(),
            Err(_) => String::new(),
        };
        let engine = scrape::parse(&page).engines.into_values().next().unwrap_or_default();
        self.check_role(&engine);
        if engine.running.is_none() {
            self.findings.warning(
                "/metrics shows no load, so other gateways' traffic is invisible",
                "drop vLLM's --disable-log-stats",
            );
        }
        if page.contains(r#"enable_prefix_caching="False""#) {
            self.findings.warning("prefix caching is off", "give vLLM --enable-prefix-caching");
        }
        match cache_size(self.config, Some(&engine)) {
            (Some(tokens), Some(size)) if (size as usize).is_multiple_of(BLOCK_TOKENS) => {
                self.findings.fine(format_args!("its KV cache holds {tokens} tokens, in blocks of {size}"))
            }
            (Some(_), Some(size)) => self.findings.warning(
                format_args!("with blocks of {size} tokens, cache hits are predicted only roughly"),
                format_args!("give vLLM a --block-size that is a multiple of {BLOCK_TOKENS}"),
            ),
            _ => self.findings.warning(
                "its KV size or block size is unknown",
                "set `kv_tokens` and `block_size` from vLLM's start-up log",
            ),
        }
    }

    async fn compare_tokens(&mut self, tokenizer: &Tokenizer) {
        let text = json!({"model": self.pool.model, "prompt": SAMPLE, "add_special_tokens": false});
        let fix = "set `tokenizer` to the files that vLLM loads";
        self.compare_ids("text", text, &tokenizer.encode(SAMPLE), fix).await;

        let messages = json!([
            {"role": "user", "content": SAMPLE},
            {"role": "assistant", "content": "Done."},
            {"role": "user", "content": "Thanks!"},
        ]);
        let chat = json!({"model": self.pool.model, "messages": messages});
        let own = Object::parse(&chat.to_string()).ok().and_then(|body| tokenizer.encode_chat(&body));
        if let Some(own) = own {
            self.compare_ids("chat", chat, &own, "set `chat_template` to what vLLM's --chat-template names").await;
        }
    }

    async fn compare_ids(&mut self, kind: &str, request: Value, own: &[u32], fix: &str) {
        let answer = match self.ask("/tokenize", request).await {
            Ok(answer) => answer,
            Err(error) => {
                let fix = "let the gateway's host reach that route, to compare ids";
                self.findings.warning(format_args!("/tokenize: {error}"), fix);
                return;
            }
        };
        let theirs: Vec<u32> = serde_json::from_value(answer["tokens"].clone()).unwrap_or_default();
        if theirs == own {
            self.findings.fine(format_args!("our token ids for {kind} equal its own"));
            return;
        }
        let same = own.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        let what = format!(
            "for {kind} we count {} tokens and it counts {}; they agree on the first {same}",
            own.len(),
            theirs.len()
        );
        self.findings.warning(what, fix);
    }

    async fn check_hit_counts(&mut self) {
        let request = json!({"model": self.pool.model, "prompt": "Hello", "max_tokens": 1});
        match self.ask("/v1/completions", request).await {
            Ok(answer) if answer["usage"]["prompt_tokens_details"].is_object() => {
                self.findings.fine("it reports cache hits")
            }
            Ok(_) => self.findings.warning(
                "it does not report cache hits, so they cannot be billed",
                "give vLLM --enable-prompt-tokens-details",
            ),
            // An embedding model has no such route.
            Err(ProbeError::Status(404, _)) => {}
            Err(error) => self.findings.warning(
                format_args!("it did not complete one token: {error}"),
                "see vLLM's log, unless it is only busy",
            ),
        }
    }

    /// A GET changes nothing, and is refused differently where the route exists.
    async fn check_adapter_loading(&mut self) {
        match self.prober.get(shard::vllm::path::LOAD_ADAPTER).await {
            Err(ProbeError::Status(405, _)) => self.findings.fine("it can load adapters"),
            _ => self
                .findings
                .problem("it cannot load adapters", "give vLLM --enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        }
    }

    async fn ask(&self, path: &str, request: Value) -> Result<Value, ProbeError> {
        let answer = self.prober.ask(path, request, TIMEOUT).await?;
        Ok(serde_json::from_slice(&answer).unwrap_or_default())
    }
}
