//! `expediter key`: makes API keys, for a file or on running gateways.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;
use shard::wire::digest::{hex, sha256};

use crate::cli::admin_client::{AdminClient, Gateways, escape};
use crate::cli::output::{print, write_rows};
use crate::cli::settings::read_key_settings;
use crate::process::block_on;
use crate::tenants::secret::{id_in, new_key};

const COLUMNS: [&str; 13] = [
    "key_id",
    "tenant",
    "state",
    "source",
    "label",
    "manage",
    "created",
    "created_by",
    "last_used",
    "expires",
    "tier",
    "limits",
    "problem",
];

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
    /// Change a key, which keeps its secret
    Set {
        key_id: String,
        /// Any of label, expires, tier, manage and its limits, such as expires=30d; KEY= takes one away
        #[arg(value_name = "KEY=VALUE", required = true)]
        settings: Vec<String>,
        #[command(flatten)]
        gateways: Gateways,
    },
    /// Stop a key from working, for good
    Revoke {
        /// Its id, or the key itself
        key_id: String,
        /// Do not also revoke the keys that it has made
        #[arg(long)]
        keep_its_keys: bool,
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
    /// Let it list, make and revoke its tenant's keys, and read their usage
    #[arg(long)]
    manage: bool,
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
            block_on(AdminClient::new(gateways)?.print_list(&route, "keys", &COLUMNS, json))
        }
        Some(KeyCommand::Set { key_id, settings, gateways }) => block_on(set(&id_in(&key_id), &settings, gateways)),
        Some(KeyCommand::Revoke { key_id, keep_its_keys, gateways }) => {
            block_on(revoke(&id_in(&key_id), keep_its_keys, gateways))
        }
    }
}

async fn set(key_id: &str, settings: &[String], gateways: Gateways) -> Result<()> {
    let patch = read_key_settings(settings)?;
    let changed = AdminClient::new(gateways)?.change(Method::PATCH, &format!("keys/{key_id}"), Some(&patch)).await;
    if let Some(reply) = changed.first_reply {
        print(|out| write_rows(&COLUMNS, &[reply], out))?;
    }
    changed.outcome
}

async fn revoke(key_id: &str, keeps_its_keys: bool, gateways: Gateways) -> Result<()> {
    let query = if keeps_its_keys { "?keep_its_keys=true" } else { "" };
    let changed = AdminClient::new(gateways)?.change(Method::DELETE, &format!("keys/{key_id}{query}"), None).await;
    changed.outcome?;
    println!("the key {key_id} is revoked");
    let reply = changed.first_reply.unwrap_or_default();
    for made in reply["revoked_keys"].as_array().into_iter().flatten() {
        println!("so is the key {}, which it made", made.as_str().unwrap_or_default());
    }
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
    let mut request = read_key_settings(&args.limits)?;
    let flags = json!({
        "tenant": args.tenant,
        "label": args.label,
        "expires": args.expires,
        "tier": args.tier,
        "key_sha256": digest,
        "manage": args.manage.then_some(true),
    });
    // Only those that are given, since an earlier release refuses a field that it does not know.
    for (field, value) in flags.as_object().into_iter().flatten() {
        if !value.is_null() {
            request[field] = value.clone();
        }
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
