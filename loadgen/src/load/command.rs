//! `expediter loadgen` at the terminal: a progress bar, Ctrl-C and the printed report.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Args, Plan, Progress, Report};
use crate::workload::TokenCounter;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

impl Args {
    /// Runs the command. Failed requests are a finding, and an error only if none completed.
    pub fn run(&self, counter: Option<TokenCounter>) -> anyhow::Result<()> {
        let plan = self.plan(counter)?;
        let report = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(watch(plan))?;
        let text = if self.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
        writeln!(io::stdout(), "{text}")?;
        ensure!(report.requests.completed > 0, "no request completed");
        Ok(())
    }
}

async fn watch(plan: Plan) -> anyhow::Result<Report> {
    // It draws on standard error, and only if that is a terminal.
    let style = ProgressStyle::with_template("{elapsed:>4} {wide_bar} {msg}")?;
    let bar = ProgressBar::new(plan.end().as_millis() as u64).with_style(style);
    let progress = Arc::new(Progress::default());
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let mut run = tokio::task::spawn_blocking({
        let progress = Arc::clone(&progress);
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
