//! The findings as SVG: a panel of bars for each, with the range over the rounds as a line.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::EXPEDITER;
use super::finding::{Finding, rounded};
use crate::palette::{FONT, OURS, THEIRS};

const COLUMNS: usize = 2;
const PANEL_WIDTH: i32 = 480;
const NAMES_WIDTH: i32 = 140;
const BAR_WIDTH: f64 = 260.0;
const ROW_HEIGHT: i32 = 22;
/// The title, the figure's name, and a blank one.
const OTHER_ROWS: usize = 3;

/// Draws the findings that set Expediter beside a peer, if there are any.
pub fn draw(findings: &[Finding], path: &Path) -> Result<()> {
    let compares = |finding: &&Finding| finding.sides.len() > 1 && finding.sides.iter().any(|side| side == EXPEDITER);
    let panels: Vec<_> = findings.iter().filter(compares).collect();
    let Some(bars) = panels.iter().map(|finding| finding.sides.len()).max() else { return Ok(()) };
    let rows = panels.len().div_ceil(COLUMNS);
    let panel_height = (bars + OTHER_ROWS) as i32 * ROW_HEIGHT;
    let size = (COLUMNS as u32 * PANEL_WIDTH as u32, rows as u32 * panel_height as u32);
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE)?;
    let centred = Pos::new(HPos::Left, VPos::Center);
    let text = TextStyle::from((FONT, 16)).pos(centred);
    let heading = TextStyle::from((FONT, 17, FontStyle::Bold)).pos(centred);
    let middle = |row: usize| (row as i32 + 1) * ROW_HEIGHT;
    for (panel, finding) in page.split_evenly((rows, COLUMNS)).iter().zip(panels) {
        let figure = &finding.figures[0];
        panel.draw_text(&finding.title, &heading, (10, middle(0)))?;
        panel.draw_text(figure.name, &text, (10, middle(1)))?;
        let longest = figure.values.iter().map(|value| value.max).fold(0.0, f64::max);
        let x = |value: f64| NAMES_WIDTH + (BAR_WIDTH * value / longest).max(0.0) as i32;
        for (index, (side, value)) in finding.sides.iter().zip(&figure.values).enumerate() {
            let y = middle(index + 2);
            let colour = if side == EXPEDITER { OURS } else { THEIRS };
            panel.draw_text(side, &text, (10, y))?;
            panel.draw(&Rectangle::new([(NAMES_WIDTH, y - 8), (x(value.median), y + 8)], colour.filled()))?;
            panel.draw(&PathElement::new([(x(value.min), y), (x(value.max), y)], BLACK))?;
            panel.draw_text(&rounded(value.median), &text, (x(value.max) + 5, y))?;
        }
    }
    Ok(page.present()?)
}
