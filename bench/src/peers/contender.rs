//! The proxies that are compared, and how each is set up to do its best on one core.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use host::child::Child;
use host::process::Process;
use loadgen::load::{ApiKey, Target};
use tempfile::TempDir;

use super::install::{self, SMG_VERSION, VLLM_ROUTER_VERSION};
use crate::rig::{self, GatewayProcess, Rig, tenant_keys};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Contender {
    Expediter,
    Nginx,
    Haproxy,
    Smg,
    SmgPrefixHash,
    VllmRouter,
}

impl Contender {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Expediter => "Expediter",
            Self::Nginx => "nginx",
            Self::Haproxy => "HAProxy",
            Self::Smg => "SMG cache_aware",
            Self::SmgPrefixHash => "SMG prefix_hash",
            Self::VllmRouter => "vllm-router",
        }
    }

    /// Installs it into `folder` if need be.
    pub fn version(self, folder: &Path) -> Result<String> {
        let banner = |program| {
            let banner = install::output(install::from_debian(folder, program)?.arg("-v"))?;
            let version = banner.split([' ', '/']).find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
            Ok(version.with_context(|| format!("{program} tells no version"))?.trim().to_owned())
        };
        match self {
            Self::Expediter => Ok(env!("CARGO_PKG_VERSION").to_owned()),
            Self::Nginx => banner("nginx"),
            Self::Haproxy => banner("haproxy"),
            Self::Smg | Self::SmgPrefixHash => install::from_pypi(folder, "smg").map(|_| SMG_VERSION.to_owned()),
            Self::VllmRouter => install::from_pypi(folder, "vllm-router").map(|_| VLLM_ROUTER_VERSION.to_owned()),
        }
    }
}

/// A contender that is running.
pub struct Proxy {
    pub name: &'static str,
    pub url: String,
    pub target: Target,
    /// Peers get a key too, so that all read the same bytes.
    pub keys: Vec<ApiKey>,
    pub tokens_per_event: u64,
    server: Server,
}

enum Server {
    Ours(Box<GatewayProcess>),
    Theirs { child: Child, _folder: TempDir },
}

impl Proxy {
    pub fn start(rig: &Rig, installed: &Path, contender: Contender, replicas: &[String]) -> Result<Self> {
        let name = contender.name();
        let port = rig::free_port()?;
        let folder = tempfile::tempdir()?;
        let write_config = |template: &str, server: fn((usize, &str)) -> String| {
            let servers: String = replicas.iter().map(|url| rig::address(url)).enumerate().map(server).collect();
            let path = folder.path().join("config");
            fs::write(&path, template.replace("{servers}", &servers).replace("{port}", &port.to_string()))?;
            anyhow::Ok(path)
        };
        let smg = |policy| {
            let mut smg = install::from_pypi(installed, "smg")?;
            // Over HTTP it routes by text, and would otherwise look for the model's tokenizer on a hub.
            smg.args(["launch", "--backend", "vllm", "--disable-tokenizer-autoload"]);
            router(smg, policy, port, replicas)
        };
        let mut command = match contender {
            Contender::Expediter => return Self::gateway(rig, name, &rig.config(replicas, &tenant_keys(1))),
            Contender::Nginx => {
                let config = write_config(include_str!("nginx.conf"), |(_, address)| format!("server {address};\n"))?;
                let mut nginx = install::from_debian(installed, "nginx")?;
                nginx.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(config);
                nginx
            }
            Contender::Haproxy => {
                let server = |(index, address): (usize, &str)| format!("server replica-{index} {address}\n");
                let mut haproxy = install::from_debian(installed, "haproxy")?;
                haproxy.args(["-db", "-f"]).arg(write_config(include_str!("haproxy.cfg"), server)?);
                haproxy
            }
            Contender::Smg => smg("cache_aware")?,
            Contender::SmgPrefixHash => smg("prefix_hash")?,
            Contender::VllmRouter => {
                router(install::from_pypi(installed, "vllm-router")?, "cache_aware", port, replicas)?
            }
        };
        let mut child = rig.start_proxy(name, command.current_dir(&folder))?;
        let url = format!("http://127.0.0.1:{port}");
        let target = child.wait_until(|| {
            let target = Target::find(&url)?;
            let is_router = !matches!(contender, Contender::Nginx | Contender::Haproxy);
            target.get(if is_router { "/readiness" } else { "/health" }, None).map(|_| target)
        })?;
        Ok(Self {
            name,
            url,
            target,
            keys: keys(1)?,
            tokens_per_event: 1,
            server: Server::Theirs { child, _folder: folder },
        })
    }

    pub fn gateway(rig: &Rig, name: &'static str, config: &toml::Table) -> Result<Self> {
        let mut config = config.clone();
        expediter::cli::rig::forbid_shedding(&mut config);
        Self::shedding_gateway(rig, name, &config)
    }

    pub fn shedding_gateway(rig: &Rig, name: &'static str, config: &toml::Table) -> Result<Self> {
        Self::ours(rig.gateway(config)?, name, config)
    }

    /// The proxy is named by its path.
    pub fn other_build(rig: &Rig, program: &Path, config: &toml::Table) -> Result<Self> {
        let rig = Rig { program: std::path::absolute(program)?, ..rig.clone() };
        let gateway = rig.gateway(config)?;
        Self::ours(gateway, program.display().to_string().leak(), config)
    }

    fn ours(gateway: GatewayProcess, name: &'static str, config: &toml::Table) -> Result<Self> {
        let keys = keys(config["tenants"].as_table().map_or(0, |tenants| tenants.len() as u32))?;
        Ok(Self {
            name,
            tokens_per_event: 1,
            url: gateway.url.clone(),
            target: Target::find(&gateway.url)?,
            keys,
            server: Server::Ours(Box::new(gateway)),
        })
    }

    pub fn process(&self) -> Process {
        self.child().process()
    }

    /// Fails if it has ended, or is a gateway that has spared itself some of the work.
    pub fn check(&self) -> Result<()> {
        ensure!(self.process().is_running(), self.child().failure("has ended"));
        match &self.server {
            Server::Ours(gateway) => crate::rig::check_all_work_was_done(gateway),
            Server::Theirs { .. } => Ok(()),
        }
    }

    fn child(&self) -> &Child {
        match &self.server {
            Server::Ours(gateway) => &gateway.child,
            Server::Theirs { child, .. } => child,
        }
    }
}

fn keys(tenants: u32) -> Result<Vec<ApiKey>> {
    tenant_keys(tenants).iter().map(|key| ApiKey::new(key)).collect()
}

/// SMG and vllm-router are forks of one router, and take the same flags. Both start a thread per allowed CPU.
fn router(mut command: Command, policy: &str, port: u16, replicas: &[String]) -> Result<Command> {
    command.args(["--policy", policy, "--log-level", "error", "--worker-startup-check-interval", "1"]);
    command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
    command.args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &rig::free_port()?.to_string()]);
    command.arg("--worker-urls").args(replicas);
    Ok(command)
}
