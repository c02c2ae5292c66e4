//! A report as one HTML file, with no script and nothing to fetch.

mod chart;

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};

pub use self::chart::{Axis, Chart, Colour};
use super::report::{Fact, TIME_COLUMNS};
use super::sweep::{STEP_COLUMNS, Step, Sweep};
use super::{Report, Verdict};

pub struct Page {
    title: &'static str,
    /// What the command printed, as HTML. Only this may hold a user's or a server's text, which is escaped.
    result: String,
    sections: Vec<(&'static str, Vec<Chart>)>,
}

impl Page {
    pub fn new(title: &'static str, text: &impl Display) -> Self {
        Self { title, result: format!("<pre>{}</pre>\n", escape(&text.to_string())), sections: Vec::new() }
    }

    /// The same as the terminal shows, laid out for any width.
    fn of_result(
        title: &'static str,
        verdict: &Verdict,
        facts: &[Fact],
        columns: &[&str],
        rows: &[Vec<String>],
    ) -> Self {
        let state = verdict.state.name();
        let mut html = format!("<p class=\"verdict {state}\">{}</p>\n<dl>\n", escape(&verdict.to_string()));
        for (label, text) in facts {
            html += &format!("<dt>{label}</dt><dd>{}</dd>\n", escape(text));
        }
        html += "</dl>\n<table>\n<thead><tr>";
        for column in columns {
            html += &format!("<th>{column}</th>");
        }
        html += "</tr></thead>\n";
        for row in rows {
            html += "<tr>";
            for (column, cell) in columns.iter().zip(row) {
                html += &format!("<td data-label=\"{column}\">{}</td>", escape(cell));
            }
            html += "</tr>\n";
        }
        Self { title, result: html + "</table>\n", sections: Vec::new() }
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
        let Self { title, result, sections } = self;
        let mut html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n{result}",
            include_str!("style.css")
        );
        for (heading, charts) in sections {
            let figures: String = charts.into_iter().map(Chart::figure).collect::<Result<_>>()?;
            html += &format!("<h2>{heading}</h2>\n<section>\n{figures}</section>\n");
        }
        html += &format!("<footer>Written at {}</footer>\n", humantime::format_rfc3339_seconds(SystemTime::now()));
        fs::write(path, html).with_context(|| cannot_write(path))
    }

    fn with_run(self, heading: &'static str, report: &Report) -> Self {
        let Some(plots) = report.plots.clone() else { return self };
        let times = [
            ("TTFT, ms", plots.ttft, &report.ttft_allowed_ms[..]),
            ("TPOT, ms", plots.tpot, &[report.tpot_target_ms]),
            ("End to end, ms", plots.end_to_end, &[]),
        ];
        let mut charts = Vec::new();
        for (title, curves, targets) in times {
            let chart = |axis| Chart::new(title, axis).targets(targets);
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

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

pub(super) fn of_run(report: &Report) -> Page {
    Page::of_result("expediter loadgen", &report.verdict, &report.facts(), &TIME_COLUMNS, &report.time_rows())
        .with_run("Distributions and timelines", report)
}

pub(super) fn of_sweep(sweep: &Sweep) -> Page {
    let steps = sweep.by_rate();
    let points =
        |figure: fn(&Step) -> Option<f64>| steps.iter().filter_map(move |step| Some((step.rate, figure(step)?)));
    let chart = |title, targets: &[f64]| Chart::new(title, Axis::Rate).targets(targets);
    let ttft_targets = sweep.ttft_allowed_ms();
    let tpot_target = steps.first().map(|step| step.report.tpot_target_ms);
    let charts = [
        chart("In time, %", &[sweep.in_time_percent]).line(
            "of those offered",
            Colour::Green,
            points(|step| Some(step.report.requests.in_time_percent())),
        ),
        chart("Output tokens a second", &[]).line(
            "completed",
            Colour::Blue,
            points(|step| Some(step.report.output_tokens_per_second)),
        ),
        chart("TTFT, ms", ttft_targets.as_slice().as_flattened())
            .line("p50", Colour::Blue, points(|step| Some(step.report.ttft_ms?.p50)))
            .line("p99", Colour::Orange, points(|step| Some(step.report.ttft_ms?.p99))),
        chart("TPOT, ms", tpot_target.as_slice())
            .line("p50", Colour::Blue, points(|step| Some(step.report.tpot_ms?.p50)))
            .line("p99", Colour::Orange, points(|step| Some(step.report.tpot_ms?.p99))),
    ];
    let title = "expediter loadgen --sweep";
    let page = Page::of_result(title, &sweep.verdict(), &sweep.facts(), &STEP_COLUMNS, &sweep.step_rows())
        .section("By rate", charts);
    match steps.iter().rfind(|step| step.passed) {
        Some(best) => page.with_run("At the highest rate that met the target", &best.report),
        None => page,
    }
}
