//! The plots of `verify --html`. Each round has a line of its own, so the host's noise shows.

use loadgen::load::html::{Axis, Chart, Colour, Page};

use super::Kind;
use super::measure::{Round, Run};
use super::report::Report;

type Side = (&'static str, Colour, fn(&Round) -> &Run);

const SIDES: [Side; 2] =
    [("direct", Colour::Blue, |round| &round.direct), ("gateway", Colour::Orange, |round| &round.gateway)];

pub fn page(report: &Report) -> Page {
    report.phases.iter().fold(Page::new("expediter verify", report), |page, phase| {
        let mut distribution = Chart::new("Distribution in each round, ms", Axis::Percentile);
        let mut medians = Chart::new("p50 through the rounds, ms", Axis::Seconds);
        let mut tails = Chart::new("p99 through the rounds, ms", Axis::Seconds);
        for (name, colour, side) in SIDES {
            for (index, round) in phase.rounds.iter().enumerate() {
                let curves = &side(round).curves;
                let in_turn = |&(second, ms): &(f64, f64)| (index as f64 * report.round_seconds + second, ms);
                distribution = distribution.line(name, colour, curves.distribution.clone());
                medians = medians.line(name, colour, curves.p50.iter().map(in_turn));
                tails = tails.line(name, colour, curves.p99.iter().map(in_turn));
            }
        }
        let heading = match phase.workload.kind {
            Kind::Requests => "Requests, each timed to its last byte",
            Kind::Streams => "Streams, each token timed from when it was due",
        };
        page.section(heading, [distribution, tails, medians])
    })
}
