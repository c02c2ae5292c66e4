//! Prints text and tables for a terminal. A name cannot steer it.

use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result};
use unicode_width::UnicodeWidthStr;

use crate::records::report::sheets::{Cell, Sheet};

/// A reader that stops early, as `head` does, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the report"),
        _ => Ok(()),
    }
}

/// Some fields of each of a list's objects, as a table.
pub fn write_rows(columns: &[&'static str], rows: &[serde_json::Value], out: &mut dyn Write) -> io::Result<()> {
    let cell = |value: &serde_json::Value| match value.as_str() {
        _ if value.is_null() || *value == serde_json::json!({}) => Cell::Text("-".to_owned()),
        text => Cell::Text(text.map_or_else(|| value.to_string(), str::to_owned)),
    };
    let rows = rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect()).collect();
    write_table(&Sheet { name: "", columns: columns.to_vec(), rows }, out)
}

pub fn write_table(sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
    let column = |position: usize| sheet.rows.iter().map(move |row| &row[position]);
    let places = |cell: &Cell| match cell {
        Cell::Decimal(digits) => digits.split_once('.').map_or(0, |(_, fraction)| fraction.len()),
        _ => 0,
    };
    // Zeros at the end bring a column's points into line.
    let text = |cell: &Cell, most_places: usize| match cell {
        Cell::Decimal(digits) => format!("{digits}{}", "0".repeat(most_places - places(cell))),
        Cell::Unknown => "-".to_owned(),
        cell => plain(cell),
    };
    let layout = |(position, heading): (usize, &&str)| {
        let places = column(position).map(places).max().unwrap_or(0);
        let width = column(position).map(|cell| text(cell, places).width()).fold(heading.len(), usize::max);
        Layout { width, places, is_text: column(position).any(|cell| matches!(cell, Cell::Text(_))) }
    };
    let layouts: Vec<_> = sheet.columns.iter().enumerate().map(layout).collect();

    let headings = sheet.columns.iter().map(|heading| Cell::Text(heading.to_string())).collect();
    for row in [&headings].into_iter().chain(&sheet.rows) {
        let cells: Vec<_> =
            row.iter().zip(&layouts).map(|(cell, layout)| layout.pad(text(cell, layout.places))).collect();
        writeln!(out, "{}", cells.join("  "))?;
    }
    Ok(())
}

struct Layout {
    width: usize,
    places: usize,
    is_text: bool,
}

impl Layout {
    fn pad(&self, text: String) -> String {
        let gap = " ".repeat(self.width - text.width());
        if self.is_text { text + &gap } else { gap + &text }
    }
}

/// Spells out the characters that would break a line, steer a terminal or reverse what follows.
pub fn spell_out(name: &str) -> String {
    name.chars().fold(String::new(), |mut text, character| {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
        text
    })
}

pub fn plain(cell: &Cell) -> String {
    match cell {
        Cell::Text(name) => spell_out(name),
        Cell::Count(count) => count.to_string(),
        Cell::Decimal(digits) => digits.clone(),
        Cell::Flag(flag) => if *flag { "yes" } else { "no" }.to_owned(),
        Cell::Unknown => String::new(),
    }
}
