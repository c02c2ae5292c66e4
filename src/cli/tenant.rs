//! `expediter tenant`: the tenants of running gateways.

use anyhow::Result;
use reqwest::Method;

use crate::cli::admin_client::{AdminClient, Gateways, escape};
use crate::cli::settings::read_settings;
use crate::process::block_on;

#[derive(clap::Subcommand)]
pub enum TenantCommand {
    /// Make a tenant, or change some of its settings
    Set {
        name: String,
        /// The keys of a tenant's table, such as tier=batch, budget=500/month or paused=true; KEY= takes one away
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
        #[command(flatten)]
        gateways: Gateways,
    },
    /// List the tenants, with the limits in force
    List {
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        gateways: Gateways,
    },
    /// Remove a tenant, and revoke its keys
    Remove {
        name: String,
        #[command(flatten)]
        gateways: Gateways,
    },
}

pub fn run(command: TenantCommand) -> Result<()> {
    match command {
        TenantCommand::Set { name, settings, gateways } => block_on(set(&name, &settings, gateways)),
        TenantCommand::List { json, gateways } => {
            let columns = ["name", "source", "tier", "pools", "limits", "budget_left", "paused", "problem"];
            block_on(AdminClient::new(gateways)?.print_list("tenants", "tenants", &columns, json))
        }
        TenantCommand::Remove { name, gateways } => block_on(remove(&name, gateways)),
    }
}

async fn set(name: &str, settings: &[String], gateways: Gateways) -> Result<()> {
    let client = AdminClient::new(gateways)?;
    let table = read_settings(settings)?;
    let changed = client.change(Method::PATCH, &route(name), Some(&table)).await;
    if let Some(reply) = changed.first_reply {
        let novelty = if reply["is_new"] == true { " is new, and" } else { "" };
        println!("the tenant {name}{novelty} has {}", reply["settings"]);
        if reply["was_removed"] == true {
            println!("a tenant of that name was removed, and this one has its spend, its past usage and its files");
        }
        if let Some(similar) = reply["similar"].as_str() {
            println!("if you meant `{similar}`, `expediter tenant remove` takes the new one away");
        }
    }
    changed.outcome
}

async fn remove(name: &str, gateways: Gateways) -> Result<()> {
    let changed = AdminClient::new(gateways)?.change(Method::DELETE, &route(name), None).await;
    if let Some(reply) = changed.first_reply {
        println!("the tenant {name} is removed; keys revoked: {}", reply["revoked_keys"]);
    }
    changed.outcome
}

fn route(name: &str) -> String {
    format!("tenants/{}", escape(name))
}
