//! `expediter tenant`: the tenants of running gateways.

use anyhow::Result;
use reqwest::Method;

use crate::cli::admin_client::{Gateways, Panel, escape, read_settings};
use crate::process::block_on;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a tenant, or change some of its settings
    Set {
        name: String,
        /// The keys of a tenant's table, such as tier=batch or budget=500/month; KEY= takes one away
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

pub fn run(command: Command) -> Result<()> {
    let route = |name: &str| format!("tenants/{}", escape(name));
    block_on(async {
        match command {
            Command::Set { name, settings, gateways } => {
                let (reply, outcome) =
                    Panel::new(gateways)?.change(Method::PATCH, &route(&name), Some(&read_settings(&settings)?)).await;
                reply.inspect(|reply| println!("the tenant {name} has {}", reply["settings"]));
                outcome
            }
            Command::List { json, gateways } => {
                let columns = ["name", "source", "tier", "pools", "limits", "budget_left", "problem"];
                Panel::new(gateways)?.print_list("tenants", "tenants", &columns, json).await
            }
            Command::Remove { name, gateways } => {
                let (reply, outcome) = Panel::new(gateways)?.change(Method::DELETE, &route(&name), None).await;
                reply
                    .inspect(|reply| println!("the tenant {name} is removed; keys revoked: {}", reply["revoked_keys"]));
                outcome
            }
        }
    })
}
