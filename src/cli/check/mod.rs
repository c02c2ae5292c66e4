//! `expediter check`: says what is wrong with a file, this host or the replicas, and how to mend it.
//!
//! The check holds a port only for a moment and writes nothing, so it can run beside the gateway that it checks.

mod host;
mod prices;
mod replica;
mod schema;
mod sign_in;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use scheduler::engine::Role;

use crate::config::Config;
use crate::config::redis::RedisConfig;
use crate::fleet::gossip::Stream;
use crate::fleet::probe::Access;

const REDIS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Check the file and this host, and connect to nothing
    #[arg(long)]
    offline: bool,
    /// Do not ask each replica for one token, which is the only way to see whether it reports cache hits
    #[arg(long)]
    no_inference: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Fine,
    /// The gateway will work, but less well.
    Warning,
    Problem,
}

/// What was found about one subject.
#[derive(Default)]
struct Findings(Vec<Remark>);

struct Remark {
    level: Level,
    text: String,
}

impl Findings {
    fn fine(&mut self, what: impl Display) {
        self.0.push(Remark { level: Level::Fine, text: what.to_string() });
    }

    fn warning(&mut self, what: impl Display, fix: impl Display) {
        self.0.push(Remark { level: Level::Warning, text: format!("{what}\n           fix: {fix}") });
    }

    fn problem(&mut self, what: impl Display, fix: impl Display) {
        self.0.push(Remark { level: Level::Problem, text: format!("{what}\n           fix: {fix}") });
    }
}

/// Prints findings as they come, and counts them.
#[derive(Default)]
struct CheckReport {
    warnings: usize,
    problems: usize,
}

impl CheckReport {
    fn print(&mut self, subject: impl Display, Findings(findings): Findings) {
        println!("{subject}");
        for Remark { level, text } in findings {
            match level {
                Level::Fine => println!("  ok       {text}"),
                Level::Warning => {
                    println!("  warning  {text}");
                    self.warnings += 1;
                }
                Level::Problem => {
                    println!("  PROBLEM  {text}");
                    self.problems += 1;
                }
            }
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let config = Config::load(&args.config)?;
    config.check_door()?;
    let mut report = CheckReport::default();
    report.print(args.config.display(), file(&config));
    if let Some(folder) = &config.server.state {
        report.print(format_args!("The state in {}", folder.display()), state(&config, folder));
    }
    report.print("This host", host::check(&config)?);
    if !args.offline {
        crate::process::block_on(async {
            for (name, pool) in &config.pools {
                replica::check_pool(&mut report, &config, name, pool, !args.no_inference).await;
            }
            if let Some(server) = &config.quota.redis {
                let mut findings = redis(server).await;
                if findings.0.iter().all(|remark| remark.level == Level::Fine)
                    && let Err(error) = Stream::of(&config.quota, server).check().await
                {
                    let problem = format_args!("gateways cannot share the fleet's load: {error:#}");
                    findings.warning(problem, "allow the commands that docs/redis.md lists");
                }
                report.print("Redis, for quotas", findings);
            }
            if let Some(ship) = &config.usage.ship {
                report.print("Redis, for shipping usage", redis(&ship.redis).await);
            }
            if let Some(settings) = &config.sign_in {
                report.print("The provider, for sign-in", sign_in::check_provider(settings).await);
            }
            Ok(())
        })?;
    }
    println!("\nProblems: {}. Warnings: {}.", report.problems, report.warnings);
    ensure!(report.problems == 0, "the check found problems");
    Ok(())
}

fn file(config: &Config) -> Findings {
    let mut findings = Findings::default();
    let replicas: usize = config.pools.values().map(|pool| pool.members().count()).sum();
    findings.fine(format_args!(
        "pools: {}, replicas: {replicas}, tenants: {}",
        config.pools.len(),
        config.tenants.len()
    ));
    for (table, tls) in [("tls", &config.server.tls), ("admin_tls", &config.server.admin_tls)] {
        match tls.as_ref().map(crate::process::tls::toward_clients) {
            Some(Ok(_)) => findings.fine(format_args!("[server.{table}]: the certificate and its key go together")),
            Some(Err(error)) => {
                let fix = format!("point [server.{table}] at a PEM chain and its key");
                findings.problem(format_args!("{error:#}"), &fix);
            }
            None => {}
        }
    }
    for (name, pool) in &config.pools {
        if let Err(error) = Access::to(pool) {
            let fix = "point `ca_file` at the authority's PEM certificate";
            findings.problem(format_args!("[pools.{name}]: {error:#}"), fix);
        }
    }
    if let Some(Err(error)) = config.usage.ship.as_ref().map(|ship| ship.redis.check()) {
        findings.problem(format_args!("[usage.ship]: {error:#}"), "correct its `redis` against docs/redis.md");
    }
    for note in &config.notes {
        findings.warning(&note.text, note.remedy);
    }
    for (name, pool) in &config.pools {
        if pool.replicas.is_empty() && pool.replicas_file.is_none() {
            let fix = "list some in `replicas`";
            findings.warning(format_args!("[pools.{name}] has no replicas, so it serves nobody"), fix);
        }
    }
    for (name, pool) in &config.pools {
        let has_replicas = pool.members().next().is_some();
        if has_replicas && pool.members().all(|replica| replica.role == Role::Prefill) {
            findings.problem(
                format_args!("every replica of [pools.{name}] only prefills, so none can answer"),
                "leave `role` out for some",
            );
        }
    }
    prices::check(config, &mut findings);
    sign_in::check_file(config, &mut findings);
    if let Some(warning) = config.poller.warning() {
        findings.warning(warning, "shorten `interval` in [poller]");
    }
    if !config.tenants.is_empty() && config.usage.path.is_none() {
        findings.warning("there are tenants, but nothing records their usage", "set `path` in [usage]");
    }
    findings
}

fn state(config: &Config, folder: &Path) -> Findings {
    let mut findings = Findings::default();
    let file_admits_nobody = config.tenants.is_empty() && !config.is_open(false);
    match crate::tenants::inspect(config, folder) {
        Ok((0, faults)) if faults.is_empty() && file_admits_nobody => {
            let fix = "make one with `expediter tenant set`, or set `allow_anonymous = true` in [server]";
            findings.warning("there is no tenant, so nobody is let in", fix);
        }
        Ok((tenants, faults)) => {
            findings.fine(format_args!("tenants that were set at run time: {tenants}"));
            for fault in faults {
                findings.problem(fault, "mend the file, or change the tenant or revoke the key on a running gateway");
            }
        }
        Err(error) => {
            findings.problem(format_args!("{error:#}"), "run this as the gateway's user, or restore a backup")
        }
    }
    findings
}

/// Runs a script, since an ACL may allow connections and forbid those.
async fn redis(server: &RedisConfig) -> Findings {
    let mut findings = Findings::default();
    let try_script = async {
        let mut connection = server.connect().await?;
        anyhow::Ok(redis::cmd("EVAL").arg("return 1").arg(0).exec_async(&mut connection).await?)
    };
    let outcome = match tokio::time::timeout(REDIS_TIMEOUT, try_script).await {
        Ok(outcome) => outcome,
        Err(elapsed) => Err(elapsed.into()),
    };
    match outcome {
        Ok(()) => findings.fine("it answers, and runs scripts"),
        Err(error) => {
            findings.problem(format_args!("{error:#}"), "check its address, password and ACL against docs/redis.md")
        }
    }
    findings
}
