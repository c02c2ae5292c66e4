//! What a scenario found: figures side by side, and targets that are met or missed.

use std::fmt::{self, Write};

use loadgen::spread::Spread;
use serde::Serialize;

#[derive(Serialize)]
pub struct Finding {
    pub title: String,
    /// What was compared.
    pub sides: Vec<String>,
    /// The first is the one that is plotted.
    pub figures: Vec<Figure>,
    pub targets: Vec<Target>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Figure {
    pub name: &'static str,
    /// One for each side.
    pub values: Vec<Spread>,
}

#[derive(Serialize)]
pub struct Target {
    name: String,
    measured: f64,
    bound: Bound,
    pub is_met: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
}

impl Finding {
    pub fn new(title: String, sides: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let sides = sides.into_iter().map(Into::into).collect();
        Self { title, sides, figures: Vec::new(), targets: Vec::new(), notes: Vec::new() }
    }

    /// Adds a figure from each side's rounds, and returns its medians.
    pub fn figure<T>(&mut self, name: &'static str, rounds: &[Vec<T>], read: impl Fn(&T) -> f64) -> Medians {
        let values: Vec<_> = rounds.iter().map(|rounds| Spread::over(rounds, &read)).collect();
        let medians = self.sides.iter().cloned().zip(values.iter().map(|value| value.median)).collect();
        self.figures.push(Figure { name, values });
        Medians(medians)
    }

    /// Without a measurement, as when a peer was left out, there is no verdict.
    pub fn target(&mut self, name: &str, measured: Option<f64>, bound: Bound) {
        let Some(measured) = measured else { return };
        let is_met = match bound {
            Bound::AtMost(bound) => measured <= bound,
            Bound::Under(bound) => measured < bound,
            Bound::AtLeast(bound) => measured >= bound,
        };
        self.targets.push(Target { name: name.to_owned(), measured, bound, is_met });
    }
}

/// One figure's median on each side.
pub struct Medians(Vec<(String, f64)>);

impl Medians {
    pub fn of(&self, side: &str) -> Option<f64> {
        self.0.iter().find(|(name, _)| name == side).map(|(_, median)| *median)
    }

    pub fn ratio(&self, side: &str, other: &str) -> Option<f64> {
        Some(self.of(side)? / self.of(other)?)
    }

    pub fn difference(&self, side: &str, other: &str) -> Option<f64> {
        Some(self.of(side)? - self.of(other)?)
    }
}

/// Three significant digits, or all before the point.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "## {}\n", self.title)?;
        let names = self.figures.iter().map(|figure| format!(" {} |", figure.name));
        writeln!(f, "| |{}\n|---|{}", String::from_iter(names), "---|".repeat(self.figures.len()))?;
        for (index, side) in self.sides.iter().enumerate() {
            write!(f, "| {side} |")?;
            for Spread { median, min, max } in self.figures.iter().map(|figure| figure.values[index]) {
                if min < max {
                    write!(f, " {} ({} to {}) |", rounded(median), rounded(min), rounded(max))?;
                } else {
                    write!(f, " {} |", rounded(median))?;
                }
            }
            writeln!(f)?;
        }
        for note in &self.notes {
            writeln!(f, "\n{note}")?;
        }
        Ok(())
    }
}

/// Every target of `findings`, as one Markdown table.
pub fn targets(findings: &[Finding]) -> String {
    let mut table = "| Work | Figure | Measured | Target | |\n|---|---|---|---|---|\n".to_owned();
    for finding in findings {
        for Target { name, measured, bound, is_met } in &finding.targets {
            let (words, bound) = match *bound {
                Bound::AtMost(bound) => ("at most", bound),
                Bound::Under(bound) => ("under", bound),
                Bound::AtLeast(bound) => ("at least", bound),
            };
            let measured = rounded(*measured);
            let bound = (bound * 100.0).round() / 100.0;
            let verdict = if *is_met { "met" } else { "**missed**" };
            // Writing to a string cannot fail.
            let _ = writeln!(table, "| {} | {name} | {measured} | {words} {bound} | {verdict} |", finding.title);
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_judged_on_medians_and_only_against_sides_that_ran() {
        let mut finding = Finding::new("Work".to_owned(), ["ours", "theirs"]);
        let cpu = finding.figure("CPU", &[vec![90.0, 300.0, 80.0], vec![60.0]], |&cpu| cpu);
        finding.target("ratio", cpu.ratio("ours", "theirs"), Bound::AtMost(1.5));
        finding.target("excess", cpu.difference("ours", "theirs"), Bound::Under(30.0));
        finding.target("absent", cpu.ratio("ours", "others"), Bound::AtLeast(1.0));
        finding.target("undefined", Some(f64::NAN), Bound::AtLeast(1.0));
        assert!(finding.to_string().ends_with("| ours | 90.0 (80.0 to 300) |\n| theirs | 60.0 |\n"));
        assert_eq!(
            Vec::from_iter(targets(&[finding]).lines().skip(2)),
            [
                "| Work | ratio | 1.50 | at most 1.5 | met |",
                "| Work | excess | 30.0 | under 30 | **missed** |",
                "| Work | undefined | NaN | at least 1 | **missed** |",
            ]
        );
    }
}
