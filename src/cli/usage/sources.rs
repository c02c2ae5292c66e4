//! Where a report's records come from: the gateways that share the Redis, and files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::bills::{self, Asking, Inventory, Part, Source, Wanted};
use crate::cli::output::spell_out;
use crate::config::quota::QuotaConfig;
use crate::records::files;
use crate::records::report::Totalling;
use crate::records::report::period::TimeRange;

/// `own_folder` is the configuration's journal, which is read here if it can be and its gateway does not answer.
pub fn read_gateways(
    totalling: &mut Totalling,
    quota: &QuotaConfig,
    period: TimeRange,
    journals: &[PathBuf],
    own_folder: Option<&Path>,
) -> Result<Vec<Part>> {
    // First, so that a mistyped name costs no wait.
    let named = read_files(totalling, journals)?;
    let asking = Asking { period, wanted: &Wanted::Records, deadline: None };
    let mut gathering = bills::gather(quota, &asking, None, &mut |gateway, file, content| {
        totalling.read(&spell_out(&format!("{gateway}:{file}")), content)
    })?;
    gathering.add_copies(&named);
    if let Some(folder) = own_folder
        && let Ok(own) = Inventory::of_folder(folder)
        && !gathering.has_heard_from(&own)
    {
        read_files(totalling, &[folder.to_owned()])?;
        gathering.add_copies(&own);
    }
    Ok(gathering.parts())
}

pub fn read_files(totalling: &mut Totalling, journals: &[PathBuf]) -> Result<Inventory> {
    let paths = files::find(journals)?;
    for path in &paths {
        totalling.read_path(path)?;
    }
    Ok(Inventory::of_files(paths, journals))
}

/// A sentence for a part that has not come from its gateway.
pub fn describe(part: &Part) -> Option<String> {
    let cause = spell_out(part.cause.as_ref()?);
    let (Some(name), Some(id)) = (&part.name, &part.id) else { return Some(format!("INCOMPLETE: {cause}")) };
    let gateway = format!("the gateway {name:?} ({})", spell_out(id));
    Some(match part.source {
        Source::Missing => format!("INCOMPLETE: the part of {gateway} is missing: {cause}"),
        Source::Retired => format!("Without {gateway}: {cause}"),
        Source::Copy | Source::Gateway => format!("From a copy of the journal of {gateway}: {cause}"),
    })
}

/// Why the command fails, if it does, and what to do about it.
pub fn complaint(parts: &[Part]) -> Option<String> {
    let missing = Vec::from_iter(parts.iter().filter(|part| part.source == Source::Missing));
    if missing.is_empty() {
        return None;
    }
    let mut lines = vec!["the bill is not whole".to_owned()];
    lines.extend(missing.iter().filter_map(|part| describe(part)));
    if missing.iter().any(|part| part.id.is_some()) {
        lines.push("Start a gateway that is down, or name an up-to-date copy of its journal's folder.".to_owned());
        lines.push("If a gateway and its journal are gone for good, give it up with --retire ID.".to_owned());
    }
    if missing.iter().any(|part| part.id.is_none()) {
        lines.push("To bill from files alone, name every gateway's journal and add --offline.".to_owned());
    }
    Some(lines.join("\n  "))
}
