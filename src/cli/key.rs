//! `expediter key`: makes API keys, for a file or on running gateways.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;
use shard::wire::digest::{hex, sha256};

use crate::cli::admin_client::{Gateways, Panel, escape, read_settings};
use crate::process::block_on;
use crate::tenants::secret::new_key;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print {"key": …, "key_sha256": …}
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a key on running gateways, and print it once
    Add(AddArgs),
    /// List keys, without their secrets
    List {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        gateways: Gateways,
    },
    /// Stop a key from working, for good
    Revoke {
        key_id: String,
        #[command(flatten)]
        gateways: Gateways,
    },
}

#[derive(clap::Args)]
struct AddArgs {
    #[arg(long, value_name = "NAME")]
    tenant: String,
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// A length such as 90d, or a UTC date or time
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
    /// Take over an existing key by its digest, instead of making one
    #[arg(long, value_name = "DIGEST")]
    sha256: Option<String>,
    /// Limits of its own, which hold beside its tenant's, such as requests_per_minute=60
    #[arg(value_name = "KEY=VALUE")]
    limits: Vec<String>,
    /// Print {"key": …, "key_id": …} and the rest of the reply
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateways: Gateways,
}

pub fn run(Args { command, json }: Args) -> Result<()> {
    match command {
        None => make_for_file(json),
        Some(Command::Add(args)) => block_on(add(args)),
        Some(Command::List { tenant, json, gateways }) => {
            let route = tenant.map_or("keys".to_owned(), |name| format!("keys?tenant={}", escape(&name)));
            let columns = ["key_id", "tenant", "state", "source", "label", "expires", "limits", "problem"];
            block_on(Panel::new(gateways)?.print_list(&route, "keys", &columns, json))
        }
        Some(Command::Revoke { key_id, gateways }) => block_on(async {
            let route = format!("keys/{}", escape(&key_id.trim().to_lowercase()));
            let (_, outcome) = Panel::new(gateways)?.change(Method::DELETE, &route, None).await;
            if outcome.is_ok() {
                println!("the key {key_id} is revoked");
            }
            outcome
        }),
    }
}

fn make_for_file(is_json: bool) -> Result<()> {
    let key = new_key()?;
    let digest = hex(&sha256(key.as_bytes()));
    if is_json {
        println!("{}", json!({"key": key, "key_sha256": digest}));
    } else {
        println!("Give this key to the tenant. It is stored nowhere:\n\n{key}\n");
        println!(
            "Put this line under its [tenants.NAME], or add the digest to the list there:\n\nkey_sha256 = [\"{digest}\"]"
        );
    }
    Ok(())
}

/// The key is made here, so that only its digest travels, and every gateway gets the same.
async fn add(AddArgs { tenant, label, expires, sha256: digest, limits, json, gateways }: AddArgs) -> Result<()> {
    let key = digest.is_none().then(new_key).transpose()?;
    let digest = digest.or_else(|| key.as_ref().map(|key| hex(&sha256(key.as_bytes()))));
    let request = json!({"tenant": tenant, "label": label, "expires": expires, "key_sha256": digest, "limits": read_settings(&limits)?});
    let (reply, outcome) = Panel::new(gateways)?.change(Method::POST, "keys", Some(&request)).await;
    match (reply, json) {
        (Some(mut reply), true) => {
            reply["key"] = json!(key);
            println!("{reply}");
        }
        (Some(reply), false) => {
            key.inspect(|key| println!("Give this key to the tenant. It is stored nowhere:\n\nkey     {key}"));
            println!("key_id  {}", reply["key_id"].as_str().unwrap_or_default());
        }
        (None, _) => {}
    }
    outcome
}
