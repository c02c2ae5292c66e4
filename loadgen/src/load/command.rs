//! `expediter loadgen` at the terminal: a progress bar, Ctrl-C and the printed report.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::html::{self, Page};
use super::sweep::Sweep;
use super::{Args, Plan, Progress, Report};
use crate::workload::TokenCounter;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

impl Args {
    /// Runs the command. Failed requests are a finding, and an error only if none completed.
    pub fn run(&self, counter: Option<TokenCounter>) -> anyhow::Result<()> {
        let plan = self.plan(counter)?;
        if let Some(warning) = self.warning(plan.keys.len()) {
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
        self.html.as_deref().map(Page::check_writable).transpose()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        if self.sweep {
            let sweep = Sweep::run(&plan, |plan| {
                let report = runtime.block_on(watch(plan, &Arc::default()))?;
                // Progress is not worth failing for.
                let _ = writeln!(io::stderr(), "{:.1} requests/s: {}", report.offered_per_second, report.requests);
                Ok(report)
            })?;
            self.publish(&sweep, html::of_sweep)?;
            ensure!(sweep.highest_passing_rate.is_some(), "no rate met the target");
        } else {
            let report = runtime.block_on(watch(plan, &Arc::default()))?;
            self.publish(&report, html::of_run)?;
            ensure!(report.requests.completed > 0, "no request completed");
        }
        Ok(())
    }

    fn publish<T: Display + Serialize>(&self, result: &T, page: fn(&T) -> Page) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string_pretty(result)? } else { result.to_string() };
        writeln!(io::stdout(), "{text}")?;
        if let Some(path) = &self.html {
            page(result).save(path)?;
        }
        Ok(())
    }
}

async fn watch(plan: Plan, progress: &Arc<Progress>) -> anyhow::Result<Report> {
    // It draws on standard error, and only if that is a terminal.
    let style = ProgressStyle::with_template("{elapsed:>4} {wide_bar} {msg}")?;
    let bar = ProgressBar::new(plan.end().as_millis() as u64).with_style(style);
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let mut run = tokio::task::spawn_blocking({
        let progress = Arc::clone(progress);
        move || plan.run(&progress)
    });
    loop {
        tokio::select! {
            report = &mut run => {
                bar.finish_and_clear();
                return report?;
            }
            _ = interrupts.recv() => progress.stop(),
            () = tokio::time::sleep(REDRAW_INTERVAL) => {
                bar.set_position(bar.elapsed().as_millis() as u64);
                bar.set_message(format!("{} completed, {} failed", progress.completed(), progress.failed()));
            }
        }
    }
}
