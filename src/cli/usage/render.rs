//! Prints a report for a terminal, a spreadsheet or a program. A name stays text in each.

use std::io::{self, Write};

use serde::ser::{SerializeMap, Serializer};

use crate::cli::output::{plain, write_table};
use crate::records::report::RecordCounts;
use crate::records::report::period::TimeRange;
use crate::records::report::sheets::{Cell, Sheet};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

pub fn write(
    format: Format,
    sheets: &[Sheet],
    period: TimeRange,
    counts: &RecordCounts,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Table => write_tables(sheets, period, counts, out),
        Format::Csv => write_csv(sheets, out),
        Format::Json => write_json(sheets, period, counts, out),
    }
}

fn write_tables(sheets: &[Sheet], period: TimeRange, counts: &RecordCounts, out: &mut dyn Write) -> io::Result<()> {
    let RecordCounts { files, counted, duplicates, excluded, torn, damaged } = counts;
    writeln!(out, "{period}")?;
    write!(out, "Records: {counted} counted, {duplicates} duplicate, {excluded} excluded, ")?;
    writeln!(out, "{torn} torn, {damaged} damaged. Files: {files}")?;
    for sheet in sheets {
        writeln!(out, "\n{}", sheet.name.to_uppercase())?;
        write_table(sheet, out)?;
    }
    Ok(())
}

fn write_json(sheets: &[Sheet], period: TimeRange, counts: &RecordCounts, out: &mut dyn Write) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::pretty(&mut *out);
    let mut report = serializer.serialize_map(None)?;
    report.serialize_entry("period", &period)?;
    report.serialize_entry("records", counts)?;
    for sheet in sheets {
        report.serialize_entry(sheet.name, sheet)?;
    }
    report.end()?;
    writeln!(out)
}

fn write_csv(sheets: &[Sheet], out: &mut dyn Write) -> io::Result<()> {
    for sheet in sheets {
        writeln!(out, "{}", sheet.columns.join(","))?;
        for row in &sheet.rows {
            let fields: Vec<_> = row.iter().map(csv_field).collect();
            writeln!(out, "{}", fields.join(","))?;
        }
    }
    Ok(())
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
