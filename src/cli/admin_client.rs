//! How commands reach the admin ports of running gateways.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::output::{print, write_rows};
use crate::admin::ORDER_HEADER;
use crate::config::{ReplicaUrl, ServerConfig};

/// A reload or an upgrade may have to download a tokenizer.
const ORDER_TIMEOUT: Duration = Duration::from_secs(360);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Gateways {
    /// Each gateway's admin port [default: the file's, or 127.0.0.1:9090]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', env = "EXPEDITER_ADMIN")]
    pub admin: Vec<ReplicaUrl>,
    /// A gateway's file, only for its admin port and token; a gateway reloads the file that it was started with
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The admin token
    #[arg(long, env = "EXPEDITER_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub struct Panel {
    http: reqwest::Client,
    gateways: Vec<ReplicaUrl>,
    token: Option<String>,
}

impl Panel {
    pub fn new(Gateways { mut admin, config, token }: Gateways) -> Result<Self> {
        let server = config.map(|path| ServerConfig::load_alone(&path)).transpose()?.unwrap_or_default();
        if admin.is_empty() {
            admin.push(server.admin.0.to_string().parse().map_err(anyhow::Error::msg)?);
        }
        crate::process::tls::choose_provider();
        let http = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(ORDER_TIMEOUT)
            .pool_max_idle_per_host(0)
            .build()?;
        Ok(Self { http, gateways: admin, token: token.or(server.admin_token.map(|token| token.expose().to_owned())) })
    }

    /// Tries every gateway whatever the others say, and prints each failure. Gives the replies, and whether all replied.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Option<&Value>,
    ) -> (Vec<(&str, T)>, Result<()>) {
        let outcomes =
            join_all(self.gateways.iter().map(|gateway| self.ask(gateway, method.clone(), route, body))).await;
        let mut replies = Vec::new();
        for (gateway, outcome) in self.gateways.iter().map(ReplicaUrl::authority).zip(outcomes) {
            match outcome {
                Ok(reply) => replies.push((gateway, reply)),
                Err(error) => eprintln!("{gateway}: {error:#}"),
            }
        }
        let (all, failures) = (self.gateways.len(), self.gateways.len() - replies.len());
        (
            replies,
            (failures == 0)
                .then_some(())
                .ok_or_else(|| anyhow!("{failures} of {all} gateways did not carry out the order")),
        )
    }

    /// Changes keys or tenants on every gateway, and gives the first reply.
    pub async fn change(&self, method: Method, route: &str, body: Option<&Value>) -> (Option<Value>, Result<()>) {
        let (replies, mut outcome) = self.ask_all::<Value>(method, route, body).await;
        if let Some((gateway, _)) = replies.iter().find(|(_, reply)| reply["shared"] == false) {
            outcome = outcome.and(Err(anyhow!(
                "{gateway} has made the change, but the other gateways have not confirmed it through Redis. They get it \
                 once they can all reach Redis. To make it at once, give the same order to each with --admin"
            )));
        }
        (replies.into_iter().next().map(|(_, reply)| reply), outcome)
    }

    /// Prints a list that the first gateway gives: as it is, or as a table of these `columns`.
    pub async fn print_list(&self, route: &str, name: &str, columns: &[&'static str], is_json: bool) -> Result<()> {
        let gateway = &self.gateways[0];
        let reply: Value = self.ask(gateway, Method::GET, route, None).await.context(gateway.authority().to_owned())?;
        ensure!(reply[name].is_array(), "that is not a gateway's admin port");
        let rows = reply[name].as_array().map_or(&[][..], Vec::as_slice);
        print(|out| match is_json {
            true => writeln!(out, "{reply:#}"),
            false => write_rows(columns, rows, out),
        })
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
        let response =
            response.map_err(|error| anyhow!("cannot reach it: {}", anyhow::Error::from(error).root_cause()))?;
        let (status, body) = (response.status(), response.text().await?);
        if !status.is_success() {
            let error = serde_json::from_str::<Value>(&body).unwrap_or_default();
            let cause = error["error"]["message"].as_str().unwrap_or(body.trim());
            bail!("refused: {}", if cause.is_empty() { status.to_string() } else { cause.to_owned() });
        }
        serde_json::from_str(&body).context("that is not a gateway's admin port")
    }
}

/// For one part of a path or a query.
pub fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Reads `KEY=VALUE` as a line of TOML, where text needs no quotes. With no value, it takes the key away.
pub fn read_settings(settings: &[String]) -> Result<Value> {
    let mut table = serde_json::json!({});
    for setting in settings {
        let (key, text) = setting.split_once('=').with_context(|| format!("write {setting:?} as KEY=VALUE"))?;
        let (key, text) = (key.trim(), text.trim());
        let written = text.parse::<toml::Value>().ok().and_then(|value| serde_json::to_value(value).ok());
        let value = match (key, written.or_else(|| serde_json::from_str(text).ok())) {
            _ if text.is_empty() => Value::Null,
            ("pools" | "key_sha256", Some(list @ Value::Array(_))) => list,
            ("pools" | "key_sha256", _) => {
                text.trim_matches(['[', ']']).split(',').map(|name| name.trim().trim_matches(['"', '\''])).collect()
            }
            ("tier", _) => text.trim_matches(['"', '\'']).into(),
            ("budget", None) if let Some((amount, per)) = text.split_once('/') => {
                serde_json::json!({"amount": amount, "per": per})
            }
            (_, written) => written.unwrap_or_else(|| text.into()),
        };
        let place = key
            .split('.')
            .try_fold(&mut table, |table, part| (table.is_object() || table.is_null()).then(|| &mut table[part]));
        *place.with_context(|| format!("`{key}` is inside a setting that is no table"))? = value;
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn settings_are_read_as_a_shell_leaves_them() {
        let read =
            |settings: &[&str]| read_settings(&Vec::from_iter(settings.iter().map(|it| it.to_string()))).unwrap();
        let expected = json!({"tier": "1", "pools": ["a", "b"], "max_in_flight": 1000, "burst_tokens": null});
        for pools in ["pools=a,b", "pools=[a, b]", r#"pools=["a","b"]"#] {
            assert_eq!(read(&["tier=1", pools, "max_in_flight = 1_000", "burst_tokens="]), expected);
        }
        for budget in
            [&["budget.amount='5'", "budget.per=day"][..], &["budget=5/day"], &["budget={amount='5',per='day'}"]]
        {
            assert_eq!(read(budget), json!({"budget": {"amount": "5", "per": "day"}}));
        }
    }
}
