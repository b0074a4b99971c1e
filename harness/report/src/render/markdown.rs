//! A report as Markdown, for a job's summary or a comment on a pull request.

use crate::Token;
use crate::summary::{ErrorTable, Section, Summary, TopTokens};
use crate::wording::{escaped, figure, token};

impl Summary {
    /// The verdicts and their causes, with the figures folded away.
    pub fn markdown(&self) -> String {
        let mut blocks = vec![format!("## layerdiff: {}", self.verdict.word())];
        blocks.extend(self.by_verdict().into_iter().flat_map(Section::markdown));
        blocks.push(fenced(&self.context().map(|line| escaped(line) + "\n").collect::<String>()));
        blocks.join("\n\n") + "\n"
    }
}

impl Section {
    fn markdown(&self) -> Vec<String> {
        let figures = Vec::from_iter(
            self.table.markdown().into_iter().chain(self.top.as_ref().map(TopTokens::markdown)),
        );
        let folded = format!("<details><summary>Figures</summary>\n\n{}\n\n</details>", figures.join("\n\n"));
        [fenced(&self.to_string())].into_iter().chain((!figures.is_empty()).then_some(folded)).collect()
    }
}

impl ErrorTable {
    fn markdown(&self) -> Option<String> {
        let columns = self.filled();
        let head =
            ["".to_owned()].into_iter().chain(columns.iter().map(|&column| self.columns[column].to_owned()));
        let rows = self.rows.iter().map(|row| {
            let name = code(&row.name) + if row.is_wrong { " **wrong**" } else { "" };
            [name]
                .into_iter()
                .chain(columns.iter().map(|&column| row.errors[column].map(figure).unwrap_or_default()))
                .collect()
        });
        (!columns.is_empty()).then(|| format!("{}\n\n{}", self.caption, table(head.collect(), rows)))
    }
}

impl TopTokens {
    fn markdown(&self) -> String {
        let head = self.lists.iter().flat_map(|(engine, _)| [code(engine), "logit".to_owned()]);
        let row = |rank: usize| {
            let cells = |top: &[Token]| {
                top.get(rank)
                    .map_or_else(Default::default, |each| [code(&token(each)), format!("{:.2}", each.logit)])
            };
            self.lists.iter().flat_map(|(_, top)| cells(top)).collect()
        };
        format!(
            "Top tokens after position {}:\n\n{}",
            self.position,
            table(head.collect(), (0..self.ranks()).map(row))
        )
    }
}

fn table(head: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rule = vec!["---".to_owned(); head.len()];
    Vec::from_iter([head, rule].into_iter().chain(rows).map(|cells| format!("| {} |", cells.join(" | "))))
        .join("\n")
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
