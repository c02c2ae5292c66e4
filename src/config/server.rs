//! `[server]`: the two ports, and how the process stops.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use super::files::{locate, read_text};
use super::mistakes::explain;
use super::secret::Secret;
use super::values::{Address, Network, TimeSpan};

/// Shorter than this, a secret could be guessed.
const MIN_SECRET_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    pub listen: Address,
    pub admin: Address,
    /// In usage records. The host's name by default.
    pub name: Option<String>,
    pub zone: Option<String>,
    /// With no tenants, lets anyone in on an address that is not loopback.
    pub allow_anonymous: bool,
    /// The folder for keys, tenants, spend and drains.
    pub state: Option<PathBuf>,
    pub trusted_proxies: Vec<Network>,
    pub proxy_protocol: bool,
    pub tls: Option<TlsConfig>,
    pub admin_tls: Option<TlsConfig>,
    /// The origins whose pages may call the gateway from a browser.
    pub cors_origins: Vec<CorsOrigin>,
    /// How long connections are still accepted after SIGTERM, for a balancer to notice `/readyz`.
    pub drain_delay: TimeSpan,
    /// How long open requests may take after that.
    pub drain_timeout: TimeSpan,
    admin_token_env: Option<String>,
    admin_token_file: Option<PathBuf>,
    #[serde(skip)]
    pub admin_token: Option<Secret>,
    cache_secret_env: Option<String>,
    cache_secret_file: Option<PathBuf>,
    /// Mixed into tenants' salts, so that whoever reaches a replica by another way cannot work them out.
    #[serde(skip)]
    pub cache_secret: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

/// Of a port that has `tls`.
pub fn scheme(tls: Option<&TlsConfig>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}

/// `*`, or an origin as a browser writes it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CorsOrigin(pub String);

impl TryFrom<String> for CorsOrigin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim() == "*" {
            return Ok(Self("*".to_owned()));
        }
        match bare_origin(&text) {
            Some(origin) => Ok(Self(origin)),
            None => Err(format!("`{text}` is not an origin; write one like \"https://app.example.com\", or \"*\"")),
        }
    }
}

fn bare_origin(text: &str) -> Option<String> {
    let url = Url::parse(text).ok()?;
    let host = url.host_str()?;
    let has_path = !["", "/"].contains(&url.path());
    if has_path || url.query().is_some() || !url.username().is_empty() || host.contains('*') {
        return None;
    }
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{}://{host}{port}", url.scheme()))
}

impl Default for ServerConfig {
    fn default() -> Self {
        let loopback = |port| Address(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        Self {
            listen: loopback(8080),
            admin: loopback(9090),
            name: None,
            zone: None,
            allow_anonymous: false,
            state: None,
            trusted_proxies: Vec::new(),
            proxy_protocol: false,
            tls: None,
            admin_tls: None,
            cors_origins: Vec::new(),
            drain_delay: TimeSpan(Duration::ZERO),
            drain_timeout: TimeSpan(Duration::from_secs(300)),
            admin_token_env: None,
            admin_token_file: None,
            admin_token: None,
            cache_secret_env: None,
            cache_secret_file: None,
            cache_secret: None,
        }
    }
}

impl ServerConfig {
    /// Reads only what it takes to reach a running gateway, which may have secrets that the caller lacks.
    pub fn load_alone(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct ServerOnly {
            #[serde(default)]
            server: ServerConfig,
        }
        let text = read_text(path)?;
        let ServerOnly { mut server } =
            toml::from_str(&text).map_err(|error| explain(&error, &text).context(path.display().to_string()))?;
        let variable = server.admin_token_env.as_deref();
        let file = server.admin_token_file.as_deref();
        let folder = path.parent().unwrap_or(path);
        server.admin_token = Secret::read("admin_token", variable, file, folder).unwrap_or_default();
        Ok(server)
    }

    pub(super) fn read_files(&mut self, folder: &Path) -> Result<()> {
        let read = |name, variable: &Option<String>, file: &Option<PathBuf>| {
            let secret = Secret::read(name, variable.as_deref(), file.as_deref(), folder)?;
            let is_long_enough = secret.as_ref().is_none_or(|secret| secret.expose().len() >= MIN_SECRET_BYTES);
            ensure!(is_long_enough, "{name} must have at least {MIN_SECRET_BYTES} characters");
            Ok(secret)
        };
        self.admin_token = read("admin_token", &self.admin_token_env, &self.admin_token_file)?;
        self.cache_secret = read("cache_secret", &self.cache_secret_env, &self.cache_secret_file)?;
        for tls in [&mut self.tls, &mut self.admin_tls].into_iter().flatten() {
            tls.cert_file = locate(folder, &tls.cert_file);
            tls.key_file = locate(folder, &tls.key_file);
        }
        if let Some(state) = &mut self.state {
            *state = locate(folder, &*state);
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            !self.proxy_protocol || !self.trusted_proxies.is_empty(),
            "proxy_protocol needs `trusted_proxies` in [server], or anyone could name any address"
        );
        Ok(())
    }
}
