//! `expediter explain`: finds requests on gateways or in journals, and tells what became of each.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::Value;

use crate::cli::admin_client::{Gateways, Panel, escape};
use crate::cli::output::{print, spell_out};
use crate::cli::usage::load_config;
use crate::process::block_on;
use crate::records::find::{self, Filter};
use crate::records::{instant, story};

#[derive(clap::Args)]
pub struct Args {
    /// The reply's x-request-id, the record's id, or a trace id
    #[arg(required_unless_present_any = ["tenant", "at", "from"])]
    id: Option<String>,
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// The minute from this UTC time on, such as 2026-11-01T14:02, or 14:02 for the last such time
    #[arg(long, value_name = "TIME", value_parser = moment, conflicts_with_all = ["from", "to"])]
    at: Option<Timestamp>,
    #[arg(long, value_name = "TIME", value_parser = moment)]
    from: Option<Timestamp>,
    #[arg(long, value_name = "TIME", value_parser = moment)]
    to: Option<Timestamp>,
    /// The most requests to tell of; within a span of time, those that went worst
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// Search these folders or files, and no gateway unless --admin names one
    #[arg(long = "journal", value_name = "JOURNAL", num_args = 1..)]
    journals: Vec<PathBuf>,
    /// Print each record as a line of JSON, with its `story`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateways: Gateways,
}

pub fn run(Args { id, tenant, at, from, to, limit, journals, json, gateways }: Args) -> Result<()> {
    let to = to.or(at.and_then(|at| at.checked_add(SignedDuration::from_mins(1)).ok()));
    let filter = Filter { id, tenant, from: from.or(at), to, limit: Some(limit.into()) };
    let own_journal = gateways.config.as_deref().and_then(|path| load_config(path).ok()?.path);
    let panel = (journals.is_empty() || !gateways.admin.is_empty()).then(|| Panel::new(gateways)).transpose()?;
    let look_up = |filter: &Filter| {
        let (mut records, mut journals) = (Vec::new(), journals.clone());
        if let Some(panel) = &panel {
            let route = format!("requests?{}", query(filter)?);
            let (replies, outcome) =
                block_on(async { Ok(panel.ask_all::<Vec<Value>>(Method::GET, &route, None).await) })?;
            records.extend(replies.into_iter().flat_map(|(_, records)| records));
            // A gateway that is down has left its journal.
            journals.extend(own_journal.clone().filter(|_| outcome.is_err()));
        }
        if !journals.is_empty() && !filter.is_answered_by(&records) {
            records.extend(find::search(&journals, filter, None)?);
        }
        anyhow::Ok(records)
    };
    let mut records = look_up(&filter)?;
    if let Some(wider) = filter.widened().filter(|_| records.is_empty()) {
        records = look_up(&wider)?;
    }
    filter.keep_best(&mut records);
    ensure!(
        !records.is_empty(),
        "no such request was found. A request is recorded when it ends, and a gateway with no journal keeps only its latest. \
         Name every gateway with --admin, or their journals with --journal"
    );
    print(|out| {
        for mut record in records {
            let story = story::tell(&record);
            if json {
                record["story"] = story.into();
                writeln!(out, "{record}")?;
            } else {
                writeln!(out, "Request {}", spell_out(record["request_id"].as_str().unwrap_or_default()))?;
                story.iter().try_for_each(|sentence| writeln!(out, "  {}", spell_out(sentence)))?;
                writeln!(out)?;
            }
        }
        Ok(())
    })
}

fn query(filter: &Filter) -> Result<String> {
    let fields: serde_json::Map<String, Value> = serde_json::from_value(serde_json::to_value(filter)?)?;
    let pair = |(name, value): (&String, &Value)| {
        format!("{name}={}", escape(&value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
    };
    Ok(Vec::from_iter(fields.iter().filter(|(_, value)| !value.is_null()).map(pair)).join("&"))
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let now = Timestamp::now();
    let today = |_| instant(&format!("{}T{:0>5}", now.strftime("%F"), text.trim()));
    instant(text)
        .or_else(|error| today(error).map(|time| if time > now { time - SignedDuration::from_hours(24) } else { time }))
}
