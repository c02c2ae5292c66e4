//! Prints text and tables for a terminal. A name stays text, whatever it holds.

use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::records::report::sheets::{Cell, Sheet};

/// A reader that stops early, as `head` does, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = write(&mut out).and_then(|()| out.flush());
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the report"),
        _ => Ok(()),
    }
}

/// Some fields of each of a list's objects, as a table.
pub fn write_rows(columns: &[&'static str], objects: &[Value], out: &mut dyn Write) -> io::Result<()> {
    let mut rows = Vec::new();
    for object in objects {
        rows.push(columns.iter().map(|column| Cell::Text(text_of(&object[column]))).collect());
    }
    write_table(&Sheet { name: "", columns: columns.to_vec(), rows }, out)
}

fn text_of(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::Object(fields) if fields.is_empty() => "-".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub fn write_table(sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
    let layouts: Vec<_> = (0..sheet.columns.len()).map(|column| ColumnLayout::fit(sheet, column)).collect();
    let headings: Vec<_> = sheet.columns.iter().map(|heading| Cell::Text(heading.to_string())).collect();
    write_row(&headings, &layouts, out)?;
    for row in &sheet.rows {
        write_row(row, &layouts, out)?;
    }
    Ok(())
}

fn write_row(row: &[Cell], layouts: &[ColumnLayout], out: &mut dyn Write) -> io::Result<()> {
    let cells: Vec<_> = row.iter().zip(layouts).map(|(cell, layout)| layout.pad(cell)).collect();
    writeln!(out, "{}", cells.join("  "))
}

struct ColumnLayout {
    width: usize,
    /// The most digits after a point.
    places: usize,
    is_text: bool,
}

impl ColumnLayout {
    fn fit(sheet: &Sheet, column: usize) -> Self {
        let cells = || sheet.rows.iter().map(|row| &row[column]);
        let places = cells().map(decimal_places).max().unwrap_or(0);
        let widest_cell = cells().map(|cell| table_text(cell, places).width()).max().unwrap_or(0);
        Self {
            width: widest_cell.max(sheet.columns[column].len()),
            places,
            is_text: cells().any(|cell| matches!(cell, Cell::Text(_))),
        }
    }

    fn pad(&self, cell: &Cell) -> String {
        let text = table_text(cell, self.places);
        let gap = " ".repeat(self.width - text.width());
        if self.is_text { text + &gap } else { gap + &text }
    }
}

fn decimal_places(cell: &Cell) -> usize {
    let Cell::Decimal(digits) = cell else { return 0 };
    digits.split_once('.').map_or(0, |(_, fraction)| fraction.len())
}

fn table_text(cell: &Cell, places: usize) -> String {
    match cell {
        // Zeros at the end bring a column's points into line.
        Cell::Decimal(digits) => format!("{digits}{}", "0".repeat(places - decimal_places(cell))),
        Cell::Unknown => "-".to_owned(),
        cell => plain(cell),
    }
}

/// Spells out the characters that would break a line, steer a terminal or reverse what follows.
pub fn spell_out(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

pub fn plain(cell: &Cell) -> String {
    match cell {
        Cell::Text(name) => spell_out(name),
        Cell::Count(count) => count.to_string(),
        Cell::Decimal(digits) => digits.clone(),
        Cell::Flag(true) => "yes".to_owned(),
        Cell::Flag(false) => "no".to_owned(),
        Cell::Unknown => String::new(),
    }
}
