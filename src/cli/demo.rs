//! `expediter demo`: a gateway, a simulated fleet and some traffic, in one process.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::load::{Plan, Progress, Target, parse_duration, parse_rate};
use loadgen::workload::{Arrivals, Mix, Prose, Source, Workload};
use shard::prompt::Tokenizer;
use tracing::level_filters::LevelFilter;

use crate::config::{Address, Config, LogLevel, PoolConfig, ReplicaUrl};
use crate::fleet::tokenizer_source;
use crate::serve::{Server, Stops};

const ALIAS: &str = "gpt-fast";
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Where clients connect [default: 127.0.0.1:8080, or a free port]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Address>,
    /// Where the admin pages are served [default: 127.0.0.1:9090, or a free port]
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<Address>,
    /// Simulated replicas, each an 8B model on one A100
    #[arg(long, value_name = "N", default_value_t = 4)]
    replicas: usize,
    /// Requests a second of simulated conversations
    #[arg(long, default_value = "8", value_parser = parse_rate)]
    rate: f64,
    /// How long to run, unless interrupted
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    duration: Duration,
}

pub fn run(args: Args) -> Result<()> {
    let settings = loadgen::sim::Settings { replicas: args.replicas, listen: loopback(0), ..Default::default() };
    let model = settings.model.clone();
    println!("Fetching the tokenizer of {model}...");
    let tokenizer = match crate::process::block_on(tokenizer_source::load(&model, None)) {
        Ok(tokenizer) => Some(tokenizer),
        Err(error) => {
            println!("Running on byte estimates, without a tokenizer: {error:#}");
            None
        }
    };
    let fleet = crate::cli::sim::start(settings, tokenizer.clone())?;

    let config = config(&args, model, &fleet.urls())?;

    crate::process::block_on(async {
        let mut server = Server::prepare(config, &mut listenfd::ListenFd::empty(), Default::default(), 0).await?;
        let mut stops = Stops::new()?;
        server.start()?;
        introduce(&server, args.replicas);
        let plan = traffic(&server, &args, tokenizer.as_deref())?;
        send(plan, &mut stops).await
    })
}

fn config(args: &Args, model: String, urls: &[String]) -> Result<Config> {
    let mut pool = PoolConfig { model, aliases: vec![ALIAS.into()], ..PoolConfig::default() };
    for url in urls {
        let url: ReplicaUrl = url.parse().map_err(anyhow::Error::msg)?;
        pool.replicas.push(url.into());
    }
    let mut config = Config::default();
    config.log.level = LogLevel(LevelFilter::WARN);
    config.server.listen = args.listen.unwrap_or_else(|| or_free_port(config.server.listen));
    config.server.admin = args.admin.unwrap_or_else(|| or_free_port(config.server.admin));
    config.pools.insert("demo".into(), pool);
    config.check()?;
    Ok(config)
}

/// Runs the traffic to its end or until a signal, and prints how it goes.
async fn send(plan: Plan, stops: &mut Stops) -> Result<()> {
    let progress = Arc::new(Progress::default());
    let mut run = tokio::task::spawn_blocking({
        let progress = Arc::clone(&progress);
        move || plan.run(&progress)
    });
    let report = loop {
        tokio::select! {
            report = &mut run => break report??,
            () = stops.next() => progress.stop(),
            () = tokio::time::sleep(REPORT_INTERVAL) => {
                println!("{} requests served, {} failed", progress.completed(), progress.failed());
            }
        }
    };
    println!("\nWhat the simulated clients saw:\n\n{report}");
    ensure!(progress.failed() == 0, "some requests failed");
    Ok(())
}

fn introduce(server: &Server, replicas: usize) {
    let Server { listen, admin, .. } = server;
    println!(
        r#"
A gateway is serving {replicas} simulated replicas. They answer with filler words. Try it:

  curl -N http://{listen}/v1/chat/completions -H 'Content-Type: application/json' -d '{{"model":"{ALIAS}","stream":true,"max_tokens":20,"messages":[{{"role":"user","content":"Hello"}}]}}'

Watch it at http://{admin}/ and stop it with Ctrl-C.
"#
    );
}

fn traffic(server: &Server, args: &Args, tokenizer: Option<&Tokenizer>) -> Result<Plan> {
    let prose = match tokenizer {
        Some(tokenizer) => Prose::new(Some(&|text| tokenizer.encode(text).len())),
        None => Prose::new(None),
    };
    let workload = Workload::new(Source::Mix(Mix::chat()), Arrivals::Poisson(args.rate), 1);
    let target = Target::find(&format!("http://{}", server.listen))?;
    Ok(Plan::new(vec![target], ALIAS.into(), workload, Arc::new(prose), args.duration))
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn or_free_port(usual: Address) -> Address {
    if TcpListener::bind(usual.0).is_ok() { usual } else { Address(loopback(0)) }
}
