//! `expediter audit`: who changed what, and when.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::admin_client::{AdminClient, Gateways, escape};
use crate::cli::output::{print, write_rows};
use crate::process::block_on;

#[derive(clap::Args)]
pub struct Args {
    /// Only what concerns this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateways: Gateways,
}

#[derive(Deserialize)]
struct AuditPage {
    audit: Vec<Value>,
    /// The id after which the next page starts.
    next: Option<String>,
}

pub fn run(Args { tenant, json, gateways }: Args) -> Result<()> {
    let records = block_on(read_all(&AdminClient::new(gateways)?, tenant.as_deref()))?;
    if json {
        return print(|out| writeln!(out, "{:#}", json!({"audit": records})));
    }
    let columns = ["time", "by", "address", "gateway", "action", "tenant", "key_id", "details"];
    print(|out| write_rows(&columns, &records, out))
}

/// Oldest first. Gateways that share no Redis each have records of their own.
async fn read_all(client: &AdminClient, tenant: Option<&str>) -> Result<Vec<Value>> {
    let filter = tenant.map(|name| format!("&tenant={}", escape(name))).unwrap_or_default();
    let mut by_id = BTreeMap::new();
    let mut next = Some(String::new());
    while let Some(after) = next {
        let route = format!("audit?after={}{filter}", escape(&after));
        let replies = client.ask_all::<AuditPage>(Method::GET, &route, None).await;
        replies.outcome?;
        next = replies.received.iter().filter_map(|(_, page)| page.next.clone()).min();
        for record in replies.received.into_iter().flat_map(|(_, page)| page.audit) {
            by_id.insert(record["id"].to_string(), record);
        }
    }
    Ok(by_id.into_values().collect())
}
