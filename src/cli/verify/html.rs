//! The plots of `verify --html`. Each round has a line of its own, so the host's noise shows.

use loadgen::load::html::{Axis, Chart, Colour, Page};

use super::PhaseKind;
use super::measure::{Round, Side};
use super::report::VerifyReport;

pub fn page(report: &VerifyReport) -> Page {
    let mut page = Page::new("expediter verify", report);
    for phase in &report.phases {
        let heading = match phase.workload.kind {
            PhaseKind::Requests => "Requests, each timed to its last byte",
            PhaseKind::Streams => "Streams, each token timed from when it was due",
        };
        page = page.section(heading, charts(&phase.rounds, report.round_seconds));
    }
    page
}

fn charts(rounds: &[Round], round_seconds: f64) -> [Chart; 3] {
    let mut distribution = Chart::new("Distribution in each round, ms", Axis::Percentile);
    let mut medians = Chart::new("p50 through the rounds, ms", Axis::Seconds);
    let mut tails = Chart::new("p99 through the rounds, ms", Axis::Seconds);
    for (side, name, colour) in [(Side::Direct, "direct", Colour::Blue), (Side::Gateway, "gateway", Colour::Orange)] {
        for (index, round) in rounds.iter().enumerate() {
            let curves = &round.run(side).curves;
            let in_turn = |&(second, ms): &(f64, f64)| (index as f64 * round_seconds + second, ms);
            distribution = distribution.line(name, colour, curves.distribution.clone());
            medians = medians.line(name, colour, curves.p50.iter().map(in_turn));
            tails = tails.line(name, colour, curves.p99.iter().map(in_turn));
        }
    }
    [distribution, tails, medians]
}
