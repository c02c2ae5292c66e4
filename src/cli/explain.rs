//! `expediter explain`: finds requests on gateways or in journals, and tells what became of each.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;

use crate::cli::admin_client::{AdminClient, Gateways, Replies, escape};
use crate::cli::output::{print, spell_out};
use crate::cli::usage::load_config;
use crate::process::block_on;
use crate::records::crowd::{self, Crowd};
use crate::records::find::{self, Filter};
use crate::records::line::{HeldUp, Line};
use crate::records::{instant, story};

/// Finding who filled a pool reads ten minutes of records, so it is done only for the first requests.
const MAX_CROWDS: usize = 3;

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

pub fn run(args: Args) -> Result<()> {
    let minute_end = args.at.and_then(|at| at.checked_add(SignedDuration::from_mins(1)).ok());
    let filter = Filter {
        id: args.id,
        tenant: args.tenant,
        from: args.from.or(args.at),
        to: args.to.or(minute_end),
        limit: Some(args.limit.into()),
    };
    let sources = Sources::new(args.journals, args.gateways)?;
    let mut found = Found::default();
    for round in filter.rounds() {
        found = sources.search(&round)?;
        found.lines.retain(|line| filter.matches(line));
        if !found.lines.is_empty() {
            break;
        }
    }
    if found.lines.is_empty() && found.lacks_a_gateway {
        bail!("not every gateway could be asked, and the request was not found elsewhere");
    }
    let mut lines = found.lines;
    filter.keep_best(&mut lines);
    ensure!(
        !lines.is_empty(),
        "no such request was found. A request is recorded when it ends, and a gateway with no journal keeps only its latest. \
         Name every gateway with --admin, or their journals with --journal"
    );
    let mut crowds = 0;
    for line in &mut lines {
        let mut story = story::tell(line);
        line.held_up = story::held_up(line);
        if let Some(moment) = &line.held_up
            && crowds < MAX_CROWDS
        {
            crowds += 1;
            match sources.find_crowd(moment) {
                Ok(crowd) => story.append(&mut crowd.tell(moment)),
                Err(error) => eprintln!("warning: cannot tell who filled the pool: {error:#}"),
            }
        }
        line.story = Some(story);
    }
    print(|out| {
        for line in &lines {
            write_story(line, args.json, out)?;
        }
        Ok(())
    })
}

#[derive(Default)]
struct Found {
    lines: Vec<Line<'static>>,
    /// One could not be asked.
    lacks_a_gateway: bool,
}

/// Where to look for records.
struct Sources {
    gateways: Option<AdminClient>,
    journals: Vec<PathBuf>,
    /// The journal that `--config` names.
    own_journal: Option<PathBuf>,
}

impl Sources {
    fn new(journals: Vec<PathBuf>, gateways: Gateways) -> Result<Self> {
        let own_journal = gateways.config.as_deref().and_then(|path| load_config(path).ok()?.usage.path);
        let asks_gateways = journals.is_empty() || !gateways.admin.is_empty();
        let gateways = if asks_gateways { Some(AdminClient::new(gateways)?) } else { None };
        Ok(Self { gateways, journals, own_journal })
    }

    fn search(&self, filter: &Filter) -> Result<Found> {
        let mut lines = Vec::new();
        let mut lacks_a_gateway = false;
        let mut journals = self.journals.clone();
        if let Some(gateways) = &self.gateways {
            let route = format!("requests?{}", query(filter));
            let Replies { received, outcome } =
                block_on(async { Ok(gateways.ask_all::<Vec<Line>>(Method::GET, &route, None).await) })?;
            for (_, mut found) in received {
                lines.append(&mut found);
            }
            lacks_a_gateway = outcome.is_err();
            // A gateway that is down has left its journal.
            if lacks_a_gateway && let Some(journal) = &self.own_journal {
                journals.push(journal.clone());
            }
        }
        if !journals.is_empty() && !filter.is_answered_by(&lines) {
            lines.append(&mut find::search(&journals, filter, None)?);
        }
        Ok(Found { lines, lacks_a_gateway })
    }

    /// From journals or from gateways but not both, since they may hold the same records.
    fn find_crowd(&self, moment: &HeldUp) -> Result<Crowd> {
        let gateways = match &self.gateways {
            Some(gateways) if self.journals.is_empty() => gateways,
            _ => return crowd::find(moment, [], &self.journals, None),
        };
        let except = escape(moment.except.as_deref().unwrap_or_default());
        let route = format!("crowd?pool={}&at={}&except={except}", escape(&moment.pool), moment.at);
        let Replies { received, outcome } =
            block_on(async { Ok(gateways.ask_all::<Crowd>(Method::GET, &route, None).await) })?;
        if received.is_empty() {
            let journal = self.own_journal.clone().context("no gateway could say")?;
            return crowd::find(moment, [], &[journal], None);
        }
        if outcome.is_err() {
            eprintln!("warning: the requests of those gateways are left out of who filled the pool");
        }
        let mut total = Crowd::default();
        for (_, crowd) in received {
            total.add(crowd);
        }
        Ok(total)
    }
}

fn write_story(line: &Line, is_json: bool, out: &mut dyn Write) -> io::Result<()> {
    if is_json {
        return writeln!(out, "{}", serde_json::to_string(line)?);
    }
    writeln!(out, "Request {}", spell_out(&line.request_id))?;
    for sentence in line.story.iter().flatten() {
        writeln!(out, "  {}", spell_out(sentence))?;
    }
    writeln!(out)
}

fn query(filter: &Filter) -> String {
    let fields = [
        ("id", filter.id.clone()),
        ("tenant", filter.tenant.clone()),
        ("from", filter.from.map(|time| time.to_string())),
        ("to", filter.to.map(|time| time.to_string())),
        ("limit", filter.limit.map(|limit| limit.to_string())),
    ];
    let mut pairs = Vec::new();
    for (name, value) in fields {
        if let Some(value) = value {
            pairs.push(format!("{name}={}", escape(&value)));
        }
    }
    pairs.join("&")
}

/// A time of day alone means the last such time.
fn moment(text: &str) -> Result<Timestamp, &'static str> {
    if let Ok(time) = instant(text) {
        return Ok(time);
    }
    let now = Timestamp::now();
    let today = instant(&format!("{}T{:0>5}", now.strftime("%F"), text.trim()))?;
    Ok(if today > now { today - SignedDuration::from_hours(24) } else { today })
}
