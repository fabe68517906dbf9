//! Text in aligned columns.

use std::io::Write;

use anyhow::Result;

/// Lines up the cells of some rows, each of which starts with `indent`.
pub fn align<R: IntoIterator<Item: std::fmt::Display>>(
    indent: &str,
    rows: impl IntoIterator<Item = R>,
) -> Result<String> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        let cells = Vec::from_iter(
            row.into_iter().map(|cell| cell.to_string().replace(char::is_control, " ")),
        );
        writeln!(table, "{indent}{}", cells.join("\t"))?;
    }
    let text = String::from_utf8(table.into_inner()?)?;
    Ok(text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}
