//! Writes Prometheus's text format.

use std::fmt::{Display, Write};
use std::time::Duration;

use shard::reporting::stats::Durations;

pub type Labels<'a> = [(&'a str, &'a str)];

#[derive(Default)]
pub struct Exposition {
    pub text: String,
    name: &'static str,
}

impl Exposition {
    /// Starts a metric, whose samples must follow at once. The name gets the prefix `expediter_`.
    fn begin(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        let _ = writeln!(self.text, "# HELP expediter_{name} {help}\n# TYPE expediter_{name} {kind}");
    }

    pub fn begin_counter(&mut self, name: &'static str, help: &str) {
        self.begin(name, "counter", help);
    }

    pub fn begin_gauge(&mut self, name: &'static str, help: &str) {
        self.begin(name, "gauge", help);
    }

    pub fn begin_histogram(&mut self, name: &'static str, help: &str) {
        self.begin(name, "histogram", help);
    }

    pub fn sample(&mut self, labels: &Labels, value: impl Display) {
        self.write("", labels, value);
    }

    /// `bounds` are in seconds.
    pub fn histogram(&mut self, labels: &Labels, bounds: &[f64], durations: &Durations) {
        for bound in bounds {
            let count = durations.count_up_to(Duration::from_secs_f64(*bound));
            self.write("_bucket", &[labels, &[("le", &bound.to_string())]].concat(), count);
        }
        self.write("_bucket", &[labels, &[("le", "+Inf")]].concat(), durations.count());
        self.write("_sum", labels, durations.sum.as_secs_f64());
        self.write("_count", labels, durations.count());
    }

    fn write(&mut self, suffix: &str, labels: &Labels, value: impl Display) {
        let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "expediter_{}{suffix}{labels} {value}", self.name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text() {
        let mut page = Exposition::default();
        page.begin_gauge("up", "Help.");
        page.sample(&[("pool", "a\"} 1\n\\")], 1);
        assert_eq!(page.text.lines().last(), Some(r#"expediter_up{pool="a\"} 1\n\\"} 1"#));
    }
}
