//! The study's plots, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::capacities::Capacities;
use super::rules::Rule;
use super::scenario::{Policy, Scenario};
use super::table::mean;
use crate::palette::{FONT, OURS, THEIRS};

/// A panel of bars for each workload.
pub fn capacity(capacities: &Capacities, path: &Path) -> Result<()> {
    const NAMES_WIDTH: i32 = 190;
    const PANEL_WIDTH: i32 = 150;
    const BAR_WIDTH: f64 = 105.0;
    const ROW_HEIGHT: i32 = 26;
    let panels = capacities.works.len() as i32;
    let rows = capacities.rows.len() as i32;
    let size = ((NAMES_WIDTH + panels * PANEL_WIDTH) as u32, ((rows + 3) * ROW_HEIGHT) as u32);
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE)?;
    let page = page.titled("Capacity of eight replicas in requests/s (simulated)", (FONT, 20))?;
    let text = TextStyle::from((FONT, 16)).pos(Pos::new(HPos::Left, VPos::Center));
    let middle = |row: usize| (row as i32 + 1) * ROW_HEIGHT + ROW_HEIGHT / 2;
    for (row, (policy, _)) in capacities.rows.iter().enumerate() {
        page.draw_text(policy.name(), &text, (10, middle(row)))?;
    }
    for (work, name) in capacities.works.iter().enumerate() {
        let left = NAMES_WIDTH + work as i32 * PANEL_WIDTH;
        page.draw_text(name, &text, (left, ROW_HEIGHT / 2))?;
        let longest = mean(&capacities.best(work, |_| true));
        for (row, (policy, cells)) in capacities.rows.iter().enumerate() {
            let capacity = mean(&cells[work]);
            let y = middle(row);
            let right = left + (BAR_WIDTH * capacity / longest) as i32;
            let colour = if *policy == Policy::Expediter { OURS } else { THEIRS };
            page.draw(&Rectangle::new([(left, y - 9), (right, y + 9)], colour.filled()))?;
            page.draw_text(&format!("{capacity:.1}"), &text, (right + 4, y))?;
        }
    }
    Ok(page.present()?)
}

/// What is served in time as the offered load passes capacity.
pub fn overload(seed: u64, path: &Path) -> Result<()> {
    let lines = [
        (Policy::Expediter, OURS),
        (Policy::Peer(Rule::PrefillTimesBatch), RGBColor(0xd5, 0x5e, 0x00)),
        (Policy::Peer(Rule::LongestPrefix), RGBColor(0x00, 0x9e, 0x73)),
        (Policy::Peer(Rule::LeastConnections), THEIRS),
    ];
    let page = SVGBackend::new(path, (720, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("Shared on eight replicas, past capacity (simulated)", (FONT, 20))
        .margin(15)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0.0..110.0, 0.0..70.0)?;
    let whole = |rate: &f64| format!("{rate:.0}");
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style((FONT, 16))
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .x_desc("Offered, requests/s")
        .y_desc("Served in time, requests/s")
        .draw()?;
    for (policy, colour) in lines {
        let scenario = Scenario { policy, seed, requests: 6_000, ..Scenario::default() };
        let point = |rate: f64| (rate, rate * scenario.run(rate).in_time(|_| true));
        let points = [10, 20, 25, 30, 35, 40, 45, 50, 55, 60, 70, 90, 110].map(|rate| point(rate.into()));
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(policy.name())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16)).background_style(WHITE).draw()?;
    Ok(page.present()?)
}
