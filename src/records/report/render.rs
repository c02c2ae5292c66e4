//! Prints a report for a terminal, a spreadsheet or a program. A name stays text in each.

use std::io::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use unicode_width::UnicodeWidthStr;

use super::Census;
use super::period::Period;
use super::sheets::{Cell, Sheet};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

pub fn write(format: Format, sheets: &[Sheet], period: Period, census: &Census, out: &mut dyn Write) -> io::Result<()> {
    match format {
        Format::Table => {
            let Census { files, counted, duplicates, excluded, torn, damaged } = census;
            writeln!(out, "{period}")?;
            write!(out, "Records: {counted} counted, {duplicates} duplicate, {excluded} excluded, ")?;
            writeln!(out, "{torn} torn, {damaged} damaged. Files: {files}")?;
            sheets.iter().try_for_each(|sheet| {
                writeln!(out, "\n{}", sheet.name.to_uppercase()).and_then(|()| write_table(sheet, out))
            })
        }
        Format::Csv => sheets.iter().try_for_each(|sheet| write_csv(sheet, out)),
        Format::Json => {
            let mut serializer = serde_json::Serializer::pretty(&mut *out);
            let mut report = serializer.serialize_map(None)?;
            report.serialize_entry("period", &period)?;
            report.serialize_entry("records", census)?;
            sheets.iter().try_for_each(|sheet| report.serialize_entry(sheet.name, sheet))?;
            report.end()?;
            writeln!(out)
        }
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

fn write_table(sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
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

/// A name is always quoted, so that it stays whole where the separator is a semicolon.
fn write_csv(sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
    let field = |cell: &Cell| {
        let text = plain(cell);
        if !matches!(cell, Cell::Text(_)) {
            return text;
        }
        // A spreadsheet runs a field that starts like a formula, quoted or not.
        let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\""))
    };
    writeln!(out, "{}", sheet.columns.join(","))?;
    sheet.rows.iter().try_for_each(|row| writeln!(out, "{}", row.iter().map(field).collect::<Vec<_>>().join(",")))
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

fn plain(cell: &Cell) -> String {
    match cell {
        Cell::Text(name) => spell_out(name),
        Cell::Count(count) => count.to_string(),
        Cell::Decimal(digits) => digits.clone(),
        Cell::Flag(flag) => if *flag { "yes" } else { "no" }.to_owned(),
        Cell::Unknown => String::new(),
    }
}

impl Serialize for Sheet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows.iter().map(|cells| Row(&self.columns, cells)))
    }
}

struct Row<'a>(&'a [&'static str], &'a [Cell]);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            // As a number, an amount would be read into a float.
            Self::Text(text) | Self::Decimal(text) => serializer.serialize_str(text),
            Self::Count(count) => serializer.serialize_u128(*count),
            Self::Flag(flag) => serializer.serialize_bool(*flag),
            Self::Unknown => serializer.serialize_none(),
        }
    }
}
