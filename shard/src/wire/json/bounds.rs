//! Where a text's long values lie. The pass that checks the text notes them, so that no later one reads them again.

use std::ops::Range;

/// A shorter value is read again in no more time than it takes to note it.
const LONG_BYTES: usize = 128;
/// A megabyte of notes. Later values are read again.
const MAX_NOTED: usize = 1 << 16;

/// Addresses, in the order of their starts.
#[derive(Default)]
pub struct Bounds(Vec<Range<usize>>);

/// The bounds from some place in the text on.
#[derive(Clone, Copy, Default)]
pub struct BoundsAhead<'b>(&'b [Range<usize>]);

impl Bounds {
    pub const NONE: Self = Self(Vec::new());

    /// A list or an object starts at `rest`. Gives what [`Self::close`] needs.
    pub fn open(&mut self, rest: &str) -> usize {
        let index = self.0.len();
        if index < MAX_NOTED {
            self.0.push(address(rest)..address(rest));
        }
        index
    }

    /// `rest` is what follows the list or object.
    pub fn close(&mut self, index: usize, rest: &str) {
        let Some(noted) = self.0.get_mut(index) else { return };
        noted.end = address(rest);
        if noted.len() < LONG_BYTES {
            self.0.truncate(index);
        }
    }

    pub fn note_string(&mut self, quoted: &str) {
        if quoted.len() >= LONG_BYTES && self.0.len() < MAX_NOTED {
            self.0.push(address(quoted)..address(quoted) + quoted.len());
        }
    }

    pub fn within(&self, value: &str) -> BoundsAhead<'_> {
        if value.len() < LONG_BYTES {
            return BoundsAhead::default();
        }
        BoundsAhead(&self.0[self.0.partition_point(|noted| noted.start <= address(value))..])
    }
}

impl BoundsAhead<'_> {
    /// The length of the value at the start of `rest`, if that was noted. Each call must be for a later place.
    pub fn length_at(&mut self, rest: &str) -> Option<usize> {
        self.0 = &self.0[self.0.iter().take_while(|noted| noted.start < address(rest)).count()..];
        let noted = self.0.first()?;
        (noted.start == address(rest) && noted.len() <= rest.len()).then(|| noted.len())
    }
}

fn address(text: &str) -> usize {
    text.as_ptr().addr()
}
