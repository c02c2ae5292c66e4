//! Learns how much more a token's prefill costs the later it comes in its prompt.
//!
//! This is a least-squares line through each prefill's time for a token, against its mean position.

use crate::speed::MAX_ATTENTION;

/// The weight of a prefill of [`HEAVY_TOKENS`].
const GAIN: f64 = 1.0 / 32.0;
const HEAVY_TOKENS: f64 = 16_000.0;
/// Prefills must weigh this much, and their positions deviate by this many tokens, to show a slope.
const LEAST_WEIGHT: f64 = 0.1;
const LEAST_DEVIATION: f64 = 8_000.0;
/// A slope under this is noise. Real models' prefill costs double between 20,000 and 50,000 tokens.
const LEAST_ATTENTION: f64 = 1.0 / 200_000.0;

/// Weighted sums, in which the past fades.
#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
pub(super) struct AttentionFit {
    weight: f64,
    position: f64,
    position_squared: f64,
    time: f64,
    position_by_time: f64,
}

impl AttentionFit {
    pub fn add(&mut self, tokens: f64, position: f64, seconds: f64) {
        let gain = GAIN * (tokens / HEAVY_TOKENS).min(1.0);
        let time = seconds / tokens;
        self.weight += gain * (1.0 - self.weight);
        self.position += gain * (position - self.position);
        self.position_squared += gain * (position * position - self.position_squared);
        self.time += gain * (time - self.time);
        self.position_by_time += gain * (position * time - self.position_by_time);
    }

    pub fn mean_position(&self) -> f64 {
        self.position / self.weight
    }

    /// As in [`Speed::attention`](crate::speed::Speed::attention), if the prefills show it.
    pub fn attention(&self) -> Option<f64> {
        let position = self.mean_position();
        let variance = self.position_squared / self.weight - position * position;
        if self.weight < LEAST_WEIGHT || variance < LEAST_DEVIATION.powi(2) {
            return None;
        }
        let time = self.time / self.weight;
        let slope = (self.position_by_time / self.weight - position * time) / variance;
        let first_token = time - slope * position;
        if first_token <= 0.0 {
            return None;
        }
        let attention = (slope / first_token).min(MAX_ATTENTION);
        Some(if attention < LEAST_ATTENTION { 0.0 } else { attention })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(positions: &[f64], seconds_for_a_token: impl Fn(f64) -> f64) -> Option<f64> {
        let mut fit = AttentionFit::default();
        for &position in positions.iter().cycle().take(30) {
            fit.add(8_000.0, position, 8_000.0 * seconds_for_a_token(position));
        }
        fit.attention()
    }

    #[test]
    fn the_slope_is_found_only_where_positions_differ_and_times_follow_them() {
        let h200 = |position| 26e-6 + 0.96e-9 * position;
        let doubles_at = 1.0 / fitted(&[4_000.0, 40_000.0, 90_000.0], h200).unwrap();
        assert!((doubles_at - 27_083.0).abs() < 1.0, "{doubles_at}");
        assert_eq!(fitted(&[4_000.0, 5_000.0], h200), None);
        assert_eq!(fitted(&[4_000.0, 90_000.0], |_| 80e-6), Some(0.0));
    }
}
