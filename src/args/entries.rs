//! Splits a list into its entries, as editors and spreadsheets save it.
//!
//! Editors add a byte order mark, CRLF, blank lines and stray spaces. Spreadsheets add quotes, and give every row as many
//! cells as the longest has. So a separator that only some lines hold is part of their entries.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Result, ensure};
use csv::{ByteRecord, ReaderBuilder, Trim};

const SEPARATORS: [u8; 3] = *b",;\t";

pub struct Entry<'a> {
    /// Counts from 1.
    pub number: usize,
    /// The line as it was written, without its ending.
    pub line: &'a [u8],
    /// Its cell, without quotes or spaces around it. An empty one stands for a blank line.
    pub text: Cow<'a, [u8]>,
}

struct Table {
    rows: Vec<ByteRecord>,
    /// The first one that is not empty, which holds the list.
    column: usize,
    has_notes: bool,
}

impl Table {
    fn of(rows: Vec<ByteRecord>) -> Option<Self> {
        let width = rows.first().map(ByteRecord::len).filter(|&width| width > 1)?;
        let mut filled = (0..width).filter(|&column| rows.iter().any(|row| !row[column].is_empty()));
        Some(Self { column: filled.next().unwrap_or(0), has_notes: filled.next().is_some(), rows })
    }
}

/// A file may have columns of notes only if its name says that it is a table.
pub fn split<'a>(file: &Path, bytes: &'a [u8]) -> Result<Vec<Entry<'a>>> {
    ensure!(!bytes.contains(&0), "it holds NUL bytes: save it as UTF-8 text or CSV");
    let mut entries = lines(bytes);
    if entries.first().is_some_and(|first| matches!(first.line, [b's', b'e', b'p', b'=', _])) {
        entries.remove(0);
    }
    let is_table = file.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv") || it.eq_ignore_ascii_case("tsv"));
    let table = SEPARATORS
        .into_iter()
        .filter(|separator| entries.iter().all(|entry| entry.line.contains(separator)))
        .filter_map(|separator| Table::of(rows(entries.iter().map(|entry| entry.line), separator)?))
        .find(|table| is_table || !table.has_notes);
    if let Some(Table { rows, column, has_notes }) = table {
        ensure!(rows.len() > 1 || !has_notes, "it is one row of several cells: give one entry a line");
        entries.iter_mut().zip(rows).for_each(|(entry, row)| entry.text = row[column].to_vec().into());
    } else {
        let quoted = Vec::from_iter(entries.iter_mut().filter(|entry| matches!(*entry.text, [b'"', .., b'"'])));
        // No line holds a NUL, so with that as the separator each is one cell.
        let rows = rows(quoted.iter().map(|entry| entry.line), 0).unwrap_or_default();
        quoted.into_iter().zip(rows).for_each(|(entry, row)| entry.text = row[0].to_vec().into());
    }
    Ok(entries)
}

fn lines(bytes: &[u8]) -> Vec<Entry<'_>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = bytes.split(|&byte| byte == end).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let entries = (1..).zip(lines).map(|(number, line)| Entry { number, line, text: line.trim_ascii().into() });
    entries.filter(|entry| !entry.text.is_empty()).collect()
}

/// Gives `None` unless each line is one row, and all have the same number of cells.
fn rows<'a>(lines: impl Iterator<Item = &'a [u8]>, separator: u8) -> Option<Vec<ByteRecord>> {
    // A quote counts only at the very start of a cell.
    let lines = Vec::from_iter(lines.map(|line| &line[line.iter().take_while(|&&byte| byte == b' ').count()..]));
    let text = lines.join(&b'\n');
    let reader = ReaderBuilder::new().has_headers(false).delimiter(separator).trim(Trim::All).from_reader(&*text);
    reader.into_byte_records().collect::<Result<Vec<_>, _>>().ok().filter(|rows| rows.len() == lines.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(name: &str, list: &str) -> Result<String> {
        let entries = split(Path::new(name), list.as_bytes())?;
        let texts = entries.iter().map(|entry| &*entry.text).filter(|text| !text.is_empty());
        Ok(String::from_utf8(Vec::from_iter(texts).join(&b'|'))?)
    }

    #[test]
    fn every_way_to_save_a_list_gives_the_same_entries() {
        for (name, list) in [
            ("plain", "a b\nc,d\n"),
            ("windows", "\u{feff} a b \r\n\r\nc,d"),
            ("mac", "a b\rc,d\r"),
            ("one column", "a b\n\"\"\n\"c,d\"\n"),
            ("all quoted", "\"a b\"\n \"c,d\" \n"),
            ("padded", "a b,,\n,,\n\"c,d\",,\n"),
            ("second column", ",a b\n,\"c,d\"\n"),
            ("semicolons", "sep=;\r\na b;\r\nc,d;\r\n"),
            ("notes.CSV", "a b,first\n\"c,d\",\n"),
            ("notes.tsv", "a b\tfirst\n\tnone\nc,d\tsecond\n"),
        ] {
            assert_eq!(texts(name, list).unwrap(), "a b|c,d", "{name}");
        }
    }

    #[test]
    fn what_no_spreadsheet_saves_stays_as_it_is() {
        assert_eq!(texts("list", "a,v\nb,v\n").unwrap(), "a,v|b,v");
        assert_eq!(texts("list.csv", "a,\nb\n").unwrap(), "a,|b");
        assert_eq!(texts("list", "\"a\nb\n").unwrap(), "\"a|b");
        assert_eq!(texts("list", "\"a\" b\nc\n").unwrap(), "\"a\" b|c");
    }

    #[test]
    fn a_list_that_runs_across_or_is_not_text_is_refused() {
        assert!(texts("list.csv", "a,b,c\n").unwrap_err().to_string().contains("one entry a line"));
        assert!(texts("list", "a\0\n\0").unwrap_err().to_string().contains("UTF-8"));
    }
}
