//! Follows a linear law whose coefficients drift.
//!
//! Each sample's error is shared among the terms by how far each could be off. That is the normalised
//! least-mean-squares filter, which cannot diverge, whatever it is fed.

/// A settled fit takes up this much of each error.
const GAIN: f64 = 0.1;
/// An error counts as no more than this share of what was expected.
const OUTLIER: f64 = 0.3;
/// This many outliers in a row on one side are a change, and each further one doubles the gain.
const CHANGE: i32 = 4;
/// Keeps sums away from zero in front of an engine that answers at once.
const SHORTEST: f64 = 1e-6;

#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
pub(super) struct Fit {
    samples: u32,
    /// Outliers in a row: positive if they were too high.
    run: i32,
}

/// One part of a measured time: `coefficient` × `amount`.
pub(super) struct Term<'a> {
    pub coefficient: &'a mut f64,
    pub amount: f64,
    /// How far the coefficient could be off.
    pub doubt: f64,
}

impl Fit {
    pub fn is_new(&self) -> bool {
        self.samples == 0
    }

    /// `measured` should be the sum of `terms` and `known`. No coefficient becomes negative: what one
    /// cannot give up is asked of the next. Gives the share of the error that went to the last term.
    pub fn update<const N: usize>(&mut self, terms: [Term; N], known: f64, measured: f64) -> f64 {
        let expected = terms.iter().map(|term| *term.coefficient * term.amount).sum::<f64>() + known + SHORTEST;
        let change = self.change_for(expected, measured);

        let variance = |term: &Term| (term.doubt * term.amount).powi(2);
        let total = terms.iter().map(variance).sum::<f64>() + SHORTEST.powi(2);
        let mut share = 0.0;
        let mut owed = 0.0;
        for (index, term) in terms.into_iter().enumerate().filter(|(_, term)| term.amount > 0.0) {
            share = variance(&term) / total;
            let part = *term.coefficient * term.amount;
            let wanted = share * change + owed;
            let is_last = index + 1 == N;
            let largest_cut = if is_last { part * OUTLIER } else { part };
            let made = wanted.max(-largest_cut);
            *term.coefficient = (part + made) / term.amount;
            owed = wanted - made;
        }
        share
    }

    /// Counts a sample, and says by how much the sum of the terms should change for it.
    fn change_for(&mut self, expected: f64, measured: f64) -> f64 {
        let error = measured - expected;
        let outlier = OUTLIER * expected;
        // Zero unless the sample is an outlier.
        let side = (error / outlier).clamp(-1.0, 1.0) as i32;
        self.run = if side * self.run > 0 { self.run.saturating_add(side) } else { side };
        self.samples = self.samples.saturating_add(1);
        let settled = GAIN * f64::from(self.run.abs() - CHANGE).max(0.0).exp2();
        let gain = settled.max(1.0 / f64::from(self.samples));
        let limit = outlier * gain.clamp(1.0, 4.0);
        gain.min(1.0) * error.clamp(-limit, limit)
    }
}
