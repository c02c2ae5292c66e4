//! What all plots have in common.

use plotters::style::RGBColor;

pub const FONT: &str = "sans-serif";
pub const OURS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
pub const THEIRS: RGBColor = RGBColor(0x99, 0x99, 0x99);
