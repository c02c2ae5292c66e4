//! `expediter key`: makes API keys, for a file or on running gateways.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;
use shard::wire::digest::{hex, sha256};

use crate::cli::admin_client::{AdminClient, Gateways, escape};
use crate::cli::settings::read_settings;
use crate::process::block_on;
use crate::tenants::secret::new_key;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<KeyCommand>,
    /// Print {"key": …, "key_sha256": …}
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum KeyCommand {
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
    /// A tier below its tenant's, such as flex
    #[arg(long, value_name = "NAME")]
    tier: Option<String>,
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
        Some(KeyCommand::Add(args)) => block_on(add(args)),
        Some(KeyCommand::List { tenant, json, gateways }) => {
            let route = match tenant {
                Some(name) => format!("keys?tenant={}", escape(&name)),
                None => "keys".to_owned(),
            };
            let columns = ["key_id", "tenant", "state", "source", "label", "expires", "tier", "limits", "problem"];
            block_on(AdminClient::new(gateways)?.print_list(&route, "keys", &columns, json))
        }
        Some(KeyCommand::Revoke { key_id, gateways }) => block_on(revoke(&key_id, gateways)),
    }
}

async fn revoke(key_id: &str, gateways: Gateways) -> Result<()> {
    let route = format!("keys/{}", escape(&key_id.trim().to_lowercase()));
    AdminClient::new(gateways)?.change(Method::DELETE, &route, None).await.outcome?;
    println!("the key {key_id} is revoked");
    Ok(())
}

fn digest_of(key: &str) -> String {
    hex(&sha256(key.as_bytes()))
}

fn make_for_file(is_json: bool) -> Result<()> {
    let key = new_key()?;
    let digest = digest_of(&key);
    if is_json {
        println!("{}", json!({"key": key, "key_sha256": digest}));
    } else {
        println!("Give this key to its holder. It is stored nowhere:\n\n{key}\n");
        println!(
            "Put this line under its [tenants.NAME] or [admins.NAME], or add the digest to the list there:\n\nkey_sha256 = [\"{digest}\"]"
        );
    }
    Ok(())
}

/// The key is made here, so that only its digest travels, and every gateway gets the same.
async fn add(args: AddArgs) -> Result<()> {
    let key = if args.sha256.is_none() { Some(new_key()?) } else { None };
    let digest = args.sha256.or(key.as_deref().map(digest_of));
    let mut request = json!({
        "tenant": args.tenant,
        "label": args.label,
        "expires": args.expires,
        "key_sha256": digest,
        "limits": read_settings(&args.limits)?,
    });
    if let Some(tier) = args.tier {
        request["tier"] = tier.into();
    }
    let changed = AdminClient::new(args.gateways)?.change(Method::POST, "keys", Some(&request)).await;
    let Some(mut reply) = changed.first_reply else { return changed.outcome };
    if args.json {
        reply["key"] = json!(key);
        println!("{reply}");
    } else {
        if let Some(key) = key {
            println!("Give this key to the tenant. It is stored nowhere:\n\nkey     {key}");
        }
        println!("key_id  {}", reply["key_id"].as_str().unwrap_or_default());
    }
    changed.outcome
}
