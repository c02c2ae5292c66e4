//! A line chart, as SVG.

use plotters::prelude::*;

use crate::load::timeline::Points;

const SIZE: (u32, u32) = (560, 250);
/// A line with fewer points than this has each of them marked.
const SPARSE_POINTS: usize = 13;

/// Each reads well on white and on black.
#[derive(Clone, Copy, PartialEq)]
pub enum Colour {
    Blue = 0x4a7de8,
    Orange = 0xdd8019,
    Green = 0x27a06a,
    /// For targets.
    Grey = 0x8892a0,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// See [`Curves::distribution`](crate::load::Curves::distribution).
    Percentile,
    Seconds,
    Rate,
}

pub struct Chart {
    title: &'static str,
    axis: Axis,
    lines: Vec<(&'static str, Colour, Points)>,
    targets: Vec<f64>,
}

impl Chart {
    pub fn new(title: &'static str, axis: Axis) -> Self {
        Self { title, axis, lines: Vec::new(), targets: Vec::new() }
    }

    /// Neighbouring lines with one name share an entry in the legend.
    pub fn line(mut self, name: &'static str, colour: Colour, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.lines.push((name, colour, points.into_iter().collect()));
        self
    }

    /// One, or the least and the most. Each is drawn only where it would not flatten the lines.
    pub fn targets(self, targets: &[f64]) -> Self {
        let mut targets = targets.to_vec();
        targets.dedup();
        Self { targets, ..self }
    }

    pub(super) fn figure(mut self) -> anyhow::Result<String> {
        let points = || self.lines.iter().flat_map(|(_, _, points)| points);
        let (right, top) = points().fold((1e-3, 1e-3), |(right, top): (f64, f64), (x, y)| (right.max(*x), top.max(*y)));
        let right = if self.axis == Axis::Percentile { right.ceil() } else { right * 1.02 };
        let names: &[_] =
            if self.targets.len() == 1 { &["target"] } else { &["smallest request's target", "largest request's"] };
        let mut highest = top;
        for (name, &target) in names.iter().zip(&self.targets) {
            if target < top * 5.0 {
                self.lines.push((name, Colour::Grey, vec![(0.0, target), (right, target)]));
                highest = highest.max(target);
            }
        }

        let svg = self.draw(right, highest * 1.08)?;
        self.lines.dedup_by_key(|(name, ..)| *name);
        let key = |(name, colour, _): &(&str, Colour, _)| {
            format!(" <span style=\"color:#{:06x}\">━ {name}</span>", *colour as u32)
        };
        let legend: String = self.lines.iter().map(key).collect();
        Ok(format!("<figure><figcaption><b>{}</b>{legend}</figcaption>{svg}</figure>\n", self.title))
    }

    fn draw(&self, right: f64, top: f64) -> anyhow::Result<String> {
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(10)
                .margin_right(28)
                .x_label_area_size(30)
                .y_label_area_size(62)
                .build_cartesian_2d(0.0..right, 0.0..top)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .x_labels(if self.axis == Axis::Percentile { right as usize + 1 } else { 6 })
                .y_labels(6)
                .x_label_formatter(&|x| match self.axis {
                    Axis::Percentile => format!("p{}", tidy(100.0 - 100.0 * 0.1f64.powf(*x))),
                    Axis::Seconds => format!("{} s", tidy(*x)),
                    Axis::Rate => format!("{}/s", tidy(*x)),
                })
                .y_label_formatter(&|y| tidy(*y).to_string())
                .draw()?;
            for (_, colour, points) in &self.lines {
                let is_target = *colour == Colour::Grey;
                let [_, red, green, blue] = (*colour as u32).to_be_bytes();
                let colour = RGBColor(red, green, blue);
                chart.draw_series([PathElement::new(
                    points.clone(),
                    colour.stroke_width(if is_target { 1 } else { 2 }),
                )])?;
                if !is_target && points.len() < SPARSE_POINTS {
                    chart.draw_series(points.iter().map(|point| Circle::new(*point, 3, colour.filled())))?;
                }
            }
            area.present()?;
        }
        Ok(svg)
    }
}

/// Without the last digits of a float's error.
fn tidy(number: f64) -> f64 {
    (number * 1e6).round() / 1e6
}
