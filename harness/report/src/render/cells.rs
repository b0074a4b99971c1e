//! The tables of a report as rows of cells, which HTML and Markdown each only have to mark up.

use crate::summary::{ErrorTable, TopTokens};
use crate::wording::token;

/// One cell of a table. The first row has the headings, and the first cell of a row says what the row is about.
pub(super) enum TableCell {
    /// Our own words, or a number.
    Text(String),
    /// A name or a token, which may come from anyone's file, and the mark that draws the eye to it.
    Name(String, Option<&'static str>),
    /// A relative error that is finite.
    Error(f64),
}

impl TableCell {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    fn error(error: f64) -> Self {
        if error.is_finite() { Self::Error(error) } else { Self::text("NaN or Inf") }
    }
}

impl ErrorTable {
    /// Only the columns that have anything in them, and nothing if none has.
    pub(super) fn cells(&self) -> Option<Vec<Vec<TableCell>>> {
        let mut rows = vec![vec![TableCell::text("name")]];
        for row in &self.rows {
            rows.push(vec![TableCell::Name(row.name.clone(), row.is_wrong.then_some("wrong"))]);
        }
        for (title, texts) in
            self.text_columns.iter().filter(|(_, all)| all.iter().any(|text| !text.is_empty()))
        {
            let cell = |row: usize| match texts.get(row).filter(|text| !text.is_empty()) {
                Some(text) => TableCell::Name(text.clone(), None),
                None => TableCell::text(""),
            };
            let cells = [TableCell::text(title)].into_iter().chain((0..).map(cell));
            rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
        }
        for (column, title) in self.columns.iter().enumerate() {
            let errors = self.rows.iter().map(|row| row.errors[column]);
            if errors.clone().any(|error| error.is_some()) {
                let cells = errors.map(|error| error.map_or(TableCell::text(""), TableCell::error));
                let cells = [TableCell::text(title)].into_iter().chain(cells);
                rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
            }
        }
        (rows[0].len() > 1).then_some(rows)
    }
}

impl TopTokens {
    /// A row for each rank. A token is marked if the first engine has another there.
    pub(super) fn cells(&self) -> Vec<Vec<TableCell>> {
        let ranks = self.lists.iter().map(|(_, top)| top.len()).max().unwrap_or(0);
        let mut rows = vec![vec![TableCell::text("rank")]];
        rows.extend((1..=ranks).map(|rank| vec![TableCell::text(rank)]));
        for (engine, top) in &self.lists {
            rows[0].extend([TableCell::Name(engine.clone(), None), TableCell::text("logit")]);
            for (rank, (each, row)) in top.iter().zip(&mut rows[1..]).enumerate() {
                let mark = self.lists[0].1.get(rank).is_some_and(|first| first.id != each.id).then_some("≠");
                row.extend([
                    TableCell::Name(token(each), mark),
                    TableCell::Text(format!("{:.2}", each.logit)),
                ]);
            }
            let width = rows[0].len();
            rows.iter_mut().for_each(|row| row.resize_with(width, || TableCell::text("")));
        }
        rows
    }
}
