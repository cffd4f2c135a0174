//! Splits a list into its entries, as editors and spreadsheets save it.
//!
//! Editors add a byte order mark, CRLF, blank lines and stray spaces. Spreadsheets add quotes, and give every row as many
//! cells as the longest has. So a separator that only some lines hold is part of their entries.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Result, ensure};
use csv::{ByteRecord, ReaderBuilder, Trim};

pub struct Entry<'a> {
    /// Counts from 1.
    pub number: usize,
    /// The line as it was written, without its ending.
    pub line: &'a [u8],
    /// Its cell, without quotes or spaces around it. An empty one stands for a blank line.
    pub text: Cow<'a, [u8]>,
    /// The file is named as a table, and this line has cells that the others lack.
    pub is_ragged: bool,
}

struct Table {
    cells: Vec<ByteRecord>,
    /// The first one that is not empty, which holds the list.
    column: usize,
    has_notes: bool,
}

impl Table {
    fn of(rows: &[&mut Entry], separator: u8) -> Option<Self> {
        let cells = rows.iter().all(|row| row.line.contains(&separator)).then(|| cells(rows, separator))??;
        let width = cells.first().map(ByteRecord::len).filter(|&width| width > 1)?;
        let mut filled = (0..width).filter(|&column| cells.iter().any(|row| !row[column].is_empty()));
        Some(Self { column: filled.next().unwrap_or(0), has_notes: filled.next().is_some(), cells })
    }
}

/// A file may have columns of notes only if its name says that it is a table.
pub fn split<'a>(file: &Path, bytes: &'a [u8]) -> Result<Vec<Entry<'a>>> {
    ensure!(!bytes.contains(&0), "it holds NUL bytes: save it as UTF-8 text or CSV");
    let mut entries = lines(bytes);
    let is_named = |extension| file.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension));
    let is_table = is_named("csv") || is_named("tsv");
    let mut separators = match entries.first().map(|first| first.line) {
        Some(&[b's', b'e', b'p', b'=', separator]) => (entries.remove(0), vec![separator]).1,
        _ if is_named("tsv") => vec![b'\t'],
        _ => b",;\t".into(),
    };
    // A comment that was typed in has no cells.
    let is_comment = |entry: &Entry| entry.text.starts_with(b"#");
    let first = entries.iter().find(|entry| !is_comment(entry)).map_or(&[][..], |entry| entry.line);
    separators.sort_by_key(|separator| first.iter().position(|byte| byte == separator));
    for &separator in &separators {
        let rows = Vec::from_iter(entries.iter_mut().filter(|it| !is_comment(it) || it.line.contains(&separator)));
        let Some(table) = Table::of(&rows, separator).filter(|table| is_table || !table.has_notes) else { continue };
        ensure!(rows.len() > 1 || !table.has_notes, "it is one row of several cells: give one entry a line");
        rows.into_iter().zip(table.cells).for_each(|(entry, cells)| entry.text = cells[table.column].to_vec().into());
        return Ok(entries);
    }
    let (quoted, bare): (Vec<_>, Vec<_>) = entries.iter_mut().partition(|it| matches!(*it.text, [b'"', .., b'"']));
    for entry in bare {
        entry.is_ragged = is_table && separators.iter().any(|separator| entry.text.contains(separator));
    }
    // No line holds a NUL, so with that as the separator each is one cell.
    let cells = cells(&quoted, 0).unwrap_or_default();
    quoted.into_iter().zip(cells).for_each(|(entry, cells)| entry.text = cells[0].to_vec().into());
    Ok(entries)
}

fn lines(bytes: &[u8]) -> Vec<Entry<'_>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = bytes.split(|&byte| byte == end).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let entries =
        (1..).zip(lines).map(|(number, line)| Entry { number, line, text: line.trim_ascii().into(), is_ragged: false });
    entries.filter(|entry| !entry.text.is_empty()).collect()
}

/// Gives `None` unless each line is one row, and all have the same number of cells.
fn cells(rows: &[&mut Entry], separator: u8) -> Option<Vec<ByteRecord>> {
    // A quote counts only at the very start of a cell.
    let lines =
        Vec::from_iter(rows.iter().map(|row| &row.line[row.line.iter().take_while(|&&byte| byte == b' ').count()..]));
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
            ("notes.tsv", "a b\tfirst, or not\n\tnone, yet\nc,d\tsecond\n"),
            ("semicolons.csv", "a b;first, or not\nc,d;second\n"),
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
