//! Prints a report for a terminal, a spreadsheet or a program. A name stays text in each.

use std::io::{self, Write};

use serde::ser::{SerializeMap, Serializer};

use crate::cli::output::{plain, write_table};
use crate::records::report::Census;
use crate::records::report::period::Period;
use crate::records::report::sheets::{Cell, Sheet};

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
