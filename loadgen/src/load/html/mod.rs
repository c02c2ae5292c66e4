//! A report as one HTML file, with no script and nothing to fetch.

mod chart;

use std::fmt::Display;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::chart::{Axis, Chart, Colour};
use super::Report;
use super::sweep::{Step, Sweep};

pub struct Page {
    title: &'static str,
    /// What the command printed. This is the only text that may hold a user's or a server's.
    text: String,
    sections: Vec<(&'static str, Vec<Chart>)>,
}

impl Page {
    pub fn new(title: &'static str, text: &impl Display) -> Self {
        Self { title, text: text.to_string(), sections: Vec::new() }
    }

    pub fn section(mut self, heading: &'static str, charts: impl Into<Vec<Chart>>) -> Self {
        self.sections.push((heading, charts.into()));
        self
    }

    /// Finds out before a long run that its report could not be saved. An older report stays as it is.
    pub fn check_writable(path: &Path) -> Result<()> {
        fs::File::options().append(true).create(true).open(path).map(drop).with_context(|| cannot_write(path))
    }

    pub fn save(self, path: &Path) -> Result<()> {
        let title = self.title;
        let text = self.text.replace('&', "&amp;").replace('<', "&lt;");
        let mut html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n<pre>{text}</pre>\n",
            include_str!("style.css")
        );
        for (heading, charts) in self.sections {
            let figures: String = charts.into_iter().map(Chart::figure).collect::<Result<_>>()?;
            html += &format!("<h2>{heading}</h2>\n<section>\n{figures}</section>\n");
        }
        fs::write(path, html).with_context(|| cannot_write(path))
    }

    fn with_run(self, heading: &'static str, report: &Report) -> Self {
        let Some(plots) = report.plots.clone() else { return self };
        let times = [
            ("TTFT, ms", plots.ttft, Some(report.ttft_target_ms)),
            ("TPOT, ms", plots.tpot, Some(report.tpot_target_ms)),
            ("End to end, ms", plots.end_to_end, None),
        ];
        let mut charts = Vec::new();
        for (title, curves, target) in times {
            let chart = |axis| Chart::new(title, axis).target(target);
            charts.push(chart(Axis::Percentile).line("distribution", Colour::Blue, curves.distribution));
            charts.push(chart(Axis::Seconds).line("p50", Colour::Blue, curves.p50).line(
                "p99",
                Colour::Orange,
                curves.p99,
            ));
        }
        let rates = Chart::new("Requests a second, by when they were due", Axis::Seconds)
            .line("offered", Colour::Orange, plots.offered)
            .line("completed", Colour::Blue, plots.completed)
            .line("in time", Colour::Green, plots.in_time);
        charts.push(rates);
        self.section(heading, charts)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

pub(super) fn of_run(report: &Report) -> Page {
    Page::new("expediter loadgen", report).with_run("Distributions and timelines", report)
}

pub(super) fn of_sweep(sweep: &Sweep) -> Page {
    let steps = sweep.by_rate();
    let points =
        |figure: fn(&Step) -> Option<f64>| steps.iter().filter_map(move |step| Some((step.rate, figure(step)?)));
    let chart = |title, target| Chart::new(title, Axis::Rate).target(target);
    let targets = steps.first().map(|step| (step.report.ttft_target_ms, step.report.tpot_target_ms));
    let charts = [
        chart("In time, %", Some(sweep.in_time_percent)).line(
            "of those offered",
            Colour::Green,
            points(|step| Some(step.in_time_percent())),
        ),
        chart("Output tokens a second", None).line(
            "completed",
            Colour::Blue,
            points(|step| Some(step.report.output_tokens_per_second)),
        ),
        chart("TTFT, ms", targets.map(|(ttft, _)| ttft))
            .line("p50", Colour::Blue, points(|step| Some(step.report.ttft_ms?.p50)))
            .line("p99", Colour::Orange, points(|step| Some(step.report.ttft_ms?.p99))),
        chart("TPOT, ms", targets.map(|(_, tpot)| tpot))
            .line("p50", Colour::Blue, points(|step| Some(step.report.tpot_ms?.p50)))
            .line("p99", Colour::Orange, points(|step| Some(step.report.tpot_ms?.p99))),
    ];
    let page = Page::new("expediter loadgen --sweep", sweep).section("By rate", charts);
    match steps.iter().rfind(|step| step.passed) {
        Some(best) => page.with_run("At the highest rate that met the target", &best.report),
        None => page,
    }
}
