//! Prints a report for a terminal, a spreadsheet or a program. A name stays text in each.

use std::io::{self, Write};

use serde::ser::{SerializeMap, Serializer};

use super::sources::describe;
use crate::bills::{Part, Source};
use crate::cli::output::{plain, spell_out, write_table};
use crate::records::report::RecordCounts;
use crate::records::report::period::TimeRange;
use crate::records::report::sheets::{Cell, Sheet};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

pub struct Report {
    pub sheets: Vec<Sheet>,
    pub period: TimeRange,
    pub counts: RecordCounts,
    /// If the gateways were asked.
    pub parts: Option<Vec<Part>>,
}

impl Report {
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.write_tables(out),
            Format::Csv => self.write_csv(out),
            Format::Json => self.write_json(out),
        }
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().flatten()
    }

    fn write_tables(&self, out: &mut dyn Write) -> io::Result<()> {
        let RecordCounts { files, counted, duplicates, excluded, torn, damaged } = self.counts;
        writeln!(out, "{}", self.period)?;
        write!(out, "Records: {counted} counted, {duplicates} duplicate, {excluded} excluded, ")?;
        writeln!(out, "{torn} torn, {damaged} damaged. Files: {files}")?;
        let present = self.parts().filter(|part| !part.is_lacking()).filter_map(|part| part.name.as_deref());
        let names = Vec::from_iter(present.map(spell_out));
        if !names.is_empty() {
            writeln!(out, "Gateways: {}", names.join(", "))?;
        }
        for sentence in self.parts().filter_map(describe) {
            writeln!(out, "{sentence}")?;
        }
        for sheet in &self.sheets {
            writeln!(out, "\n{}", sheet.name.to_uppercase())?;
            write_table(sheet, out)?;
        }
        Ok(())
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut serializer = serde_json::Serializer::pretty(&mut *out);
        let mut report = serializer.serialize_map(None)?;
        report.serialize_entry("period", &self.period)?;
        report.serialize_entry("records", &self.counts)?;
        if let Some(parts) = &self.parts {
            report.serialize_entry("complete", &!parts.iter().any(Part::is_lacking))?;
            report.serialize_entry("gateways", parts)?;
        }
        for sheet in &self.sheets {
            report.serialize_entry(sheet.name, sheet)?;
        }
        report.end()?;
        writeln!(out)
    }

    /// A missing part gets a row, since a file outlasts the command's status. A retired one is no reason to spoil the file.
    fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        for sheet in &self.sheets {
            writeln!(out, "{}", sheet.columns.join(","))?;
            for row in &sheet.rows {
                let fields: Vec<_> = row.iter().map(csv_field).collect();
                writeln!(out, "{}", fields.join(","))?;
            }
        }
        for part in self.parts() {
            match (part.source, describe(part)) {
                (Source::Missing, Some(sentence)) => writeln!(out, "{}", csv_field(&Cell::Text(sentence)))?,
                (Source::Retired, Some(sentence)) => eprintln!("warning: {sentence}"),
                _ => {}
            }
        }
        Ok(())
    }
}

/// A name is always quoted, so that it stays whole where the separator is a semicolon.
fn csv_field(cell: &Cell) -> String {
    let text = plain(cell);
    if !matches!(cell, Cell::Text(_)) {
        return text;
    }
    // A spreadsheet runs a field that starts like a formula, quoted or not.
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let prefix = if is_formula { "'" } else { "" };
    format!("\"{prefix}{}\"", text.replace('"', "\"\""))
}
