//! How commands reach the admin ports of running gateways.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::output::{print, write_rows};
use crate::admin::ORDER_HEADER;
use crate::config::{ReplicaUrl, ServerConfig, scheme};
use crate::process::tls;

/// A reload or an upgrade may have to download a tokenizer.
const ORDER_TIMEOUT: Duration = Duration::from_secs(360);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const NOT_A_GATEWAY: &str = "that is not a gateway's admin port";

#[derive(clap::Args)]
pub struct Gateways {
    /// Each gateway's admin port, with https:// if it has TLS [default: the file's, or 127.0.0.1:9090]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', env = "EXPEDITER_ADMIN")]
    pub admin: Vec<ReplicaUrl>,
    /// A gateway's file, only for its admin port and token; a gateway reloads the file that it was started with
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// An admin's key, a token from sign-in, or the admin token
    #[arg(long, env = "EXPEDITER_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The authority that signed the admin ports' certificates [default: the system's]
    #[arg(long, value_name = "FILE", env = "EXPEDITER_ADMIN_CA_FILE")]
    admin_ca_file: Option<PathBuf>,
}

pub struct AdminClient {
    http: reqwest::Client,
    gateways: Vec<ReplicaUrl>,
    token: Option<String>,
}

/// What several gateways said to one request.
pub struct Replies<'a, T> {
    /// Each with its gateway's address.
    pub received: Vec<(&'a str, T)>,
    /// An error unless all replied.
    pub outcome: Result<()>,
}

/// What came of a change to keys or tenants.
pub struct Changed {
    /// There may be one even if the change failed on another gateway.
    pub first_reply: Option<Value>,
    pub outcome: Result<()>,
}

impl AdminClient {
    pub fn new(Gateways { mut admin, config, token, admin_ca_file }: Gateways) -> Result<Self> {
        let server = match config {
            Some(path) => ServerConfig::load_alone(&path)?,
            None => ServerConfig::default(),
        };
        if admin.is_empty() {
            let url = format!("{}://{}", scheme(server.admin_tls.as_ref()), server.admin.0);
            admin.push(url.parse().map_err(anyhow::Error::msg)?);
        }
        tls::choose_provider();
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(ORDER_TIMEOUT)
            .pool_max_idle_per_host(0);
        if let Some(path) = &admin_ca_file {
            // Whoever names an authority means the token to travel under TLS.
            if let Some(plain) = admin.iter().find(|gateway| !gateway.is_https()) {
                bail!("--admin-ca-file is for TLS, so write https://{}", plain.authority());
            }
            let trust = tls::toward_replicas(Some(path)).context("--admin-ca-file")?;
            http = http.tls_backend_preconfigured(rustls::ClientConfig::clone(&trust));
        }
        let http = http.build()?;
        let token = token.or(server.admin_token.map(|token| token.expose().to_owned()));
        Ok(Self { http, gateways: admin, token })
    }

    /// Tries every gateway whatever the others say, and prints each failure.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Option<&Value>,
    ) -> Replies<'_, T> {
        let outcomes =
            join_all(self.gateways.iter().map(|gateway| self.ask(gateway, method.clone(), route, body))).await;
        let mut received = Vec::new();
        for (gateway, outcome) in self.gateways.iter().map(ReplicaUrl::authority).zip(outcomes) {
            match outcome {
                Ok(reply) => received.push((gateway, reply)),
                Err(error) => eprintln!("{gateway}: {error:#}"),
            }
        }
        let all = self.gateways.len();
        let outcome = match all - received.len() {
            0 => Ok(()),
            failures => Err(anyhow!("{failures} of {all} gateways did not carry out the order")),
        };
        Replies { received, outcome }
    }

    /// Changes keys or tenants on every gateway.
    pub async fn change(&self, method: Method, route: &str, body: Option<&Value>) -> Changed {
        let Replies { received, mut outcome } = self.ask_all::<Value>(method, route, body).await;
        if outcome.is_ok()
            && let Some((gateway, _)) = received.iter().find(|(_, reply)| reply["shared"] == false)
        {
            outcome = Err(anyhow!(
                "{gateway} has made the change, but the other gateways have not confirmed it through Redis. They get it \
                 once they can all reach Redis. To make it at once, give the same order to each with --admin"
            ));
        }
        Changed { first_reply: received.into_iter().next().map(|(_, reply)| reply), outcome }
    }

    /// Prints a list that the first gateway gives: as it is, or as a table of these `columns`.
    pub async fn print_list(&self, route: &str, name: &str, columns: &[&'static str], is_json: bool) -> Result<()> {
        let gateway = &self.gateways[0];
        let reply: Value = self.ask(gateway, Method::GET, route, None).await.context(gateway.authority().to_owned())?;
        let rows = reply[name].as_array().context(NOT_A_GATEWAY)?;
        if is_json { print(|out| writeln!(out, "{reply:#}")) } else { print(|out| write_rows(columns, rows, out)) }
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        gateway: &ReplicaUrl,
        method: Method,
        route: &str,
        body: Option<&Value>,
    ) -> Result<T> {
        let mut request = self.http.request(method, format!("{gateway}/{route}")).header(ORDER_HEADER, "1");
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.body(body.map(Value::to_string).unwrap_or_default()).send().await;
        let response = response.map_err(|error| unreachable(gateway, error))?;
        let status = response.status();
        let body = response.text().await?;
        if !status.is_success() {
            let error = serde_json::from_str::<Value>(&body).unwrap_or_default();
            let cause = error["error"]["message"].as_str().unwrap_or(body.trim());
            if status == StatusCode::UNAUTHORIZED && self.token.is_none() {
                bail!("refused: {cause}; give it as --token, or in EXPEDITER_ADMIN_TOKEN");
            }
            if cause.is_empty() {
                bail!("refused: {status}");
            }
            bail!("refused: {cause}");
        }
        serde_json::from_str(&body).context(NOT_A_GATEWAY)
    }
}

fn unreachable(gateway: &ReplicaUrl, error: reqwest::Error) -> anyhow::Error {
    let may_have_tls = !gateway.is_https() && !error.is_connect() && !error.is_timeout();
    let hint = if may_have_tls { "; if the port has TLS, write https:// before its address" } else { "" };
    anyhow!("cannot reach it: {}{hint}", anyhow::Error::from(error).root_cause())
}

/// For one part of a path or a query.
pub fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}
