//! A report as Markdown, for a job's summary or a comment on a pull request.

use super::cells::TableCell;
use crate::summary::{Section, Summary};
use crate::wording::{escaped, figure};

impl Summary {
    /// The verdicts and their causes, with the figures folded away.
    pub fn markdown(&self) -> String {
        let mut blocks = vec![format!("## layerdiff: {}", self.verdict)];
        blocks.extend(self.by_verdict().into_iter().flat_map(Section::markdown));
        blocks.push(fenced(&self.context().map(|line| escaped(line) + "\n").collect::<String>()));
        blocks.join("\n\n") + "\n"
    }
}

impl Section {
    fn markdown(&self) -> Vec<String> {
        let errors = self.table.cells().map(|cells| format!("{}\n\n{}", self.table.caption, table(&cells)));
        let mut figures = Vec::from_iter(errors);
        if let Some(top) = &self.top {
            figures.push(format!("Top tokens after position {}:\n\n{}", top.position, table(&top.cells())));
        }
        let folded = format!("<details><summary>Figures</summary>\n\n{}\n\n</details>", figures.join("\n\n"));
        [fenced(&self.to_string())].into_iter().chain((!figures.is_empty()).then_some(folded)).collect()
    }
}

fn table(rows: &[Vec<TableCell>]) -> String {
    let cell = |cell: &TableCell| match cell {
        TableCell::Text(text) => text.clone(),
        TableCell::Name(name, None) => code(name),
        TableCell::Name(name, Some(mark)) => format!("{} **{mark}**", code(name)),
        TableCell::Error(error) => figure(*error),
    };
    let mut rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(cell))));
    rows.insert(1, vec!["---".to_owned(); rows[0].len()]);
    Vec::from_iter(rows.iter().map(|cells| format!("| {} |", cells.join(" | ")))).join("\n")
}

/// More backticks than `text` has in a row. Only within code is nothing taken for a link, a mention or a tag.
fn backticks(text: &str, least: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

fn fenced(lines: &str) -> String {
    format!("{fence}text\n{lines}{fence}", fence = backticks(lines, 3))
}

/// For a cell. Renderers disagree on an escaped `|` after a backslash, so it is spelled by its number.
fn code(text: &str) -> String {
    format!("{ticks} {} {ticks}", escaped(text).replace('|', r"\u{7c}"), ticks = backticks(text, 1))
}
