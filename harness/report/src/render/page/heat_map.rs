//! Errors as the grids that `page.js` draws, with two characters for a cell.

use layerdiff_model::split_layer;

use crate::Picture;
use crate::render::markup::markup;
use crate::summary::ErrorTable;

/// The cells of all of a page's maps of layers, which is most of its size.
pub(super) const CELLS: usize = 1 << 19;
const MAX_COLUMNS: usize = 2048;
/// A cell counts the numbers of two digits from this power of ten on, of which each decade has 90.
const MIN_POWER: f64 = -20.0;

/// The largest of `errors`, to two digits. Its count is written in base 64 from `?` on, so nothing needs an escape.
fn cell(errors: &[f32]) -> [char; 2] {
    match errors.iter().copied().fold(f32::NAN, f32::max) {
        0.0 => ['0'; 2],
        f32::INFINITY => ['!'; 2],
        error if error.is_nan() => ['-'; 2],
        error => {
            let power = f64::from(error).log10().floor();
            let digits = (f64::from(error) / 10_f64.powf(power - 1.0)).round();
            let level = ((power - MIN_POWER) * 90.0 + digits - 10.0).clamp(0.0, 4095.0) as u16;
            [level / 64, level % 64].map(|digit| char::from(b'?' + digit as u8))
        }
    }
}

/// Grids that share their rows, their columns and a scale of colours.
struct Grids<'a> {
    /// Each with whether it is marked as wrong.
    rows: Vec<(String, bool)>,
    /// What each column stands for: briefly for the axis, and in full.
    columns: Vec<(usize, String)>,
    axis: &'a str,
    unit: &'a str,
    /// Each title with its rows of cells.
    grids: Vec<(&'a str, Vec<String>)>,
    /// The power of ten at which a tensor's colours start. Maps of layers have none, and share one scale.
    floor: Option<i32>,
}

impl Grids<'_> {
    fn html(&self) -> String {
        let label = |(name, is_wrong): &(String, bool)| {
            // A narrow screen has a short word in place of what comes before a layer's number.
            let start =
                split_layer(name).filter(|_| self.floor.is_none()).map_or(0, |(before, ..)| before.len());
            let (start, rest) = (markup(&name[..start]), markup(&name[start..]));
            format!("<li{}><span>{start}</span>{rest}</li>", if *is_wrong { r#" class="wrong""# } else { "" })
        };
        let grid = |(title, rows): &(&str, Vec<String>)| {
            format!(
                r#"<div class="grid"><h4>{title}</h4><canvas tabindex="0" role="img" aria-label="{title}. The arrow keys read its cells." data-cells="{}"></canvas></div>"#,
                rows.join(" ")
            )
        };
        let (ticks, columns): (Vec<_>, Vec<_>) =
            self.columns.iter().map(|(tick, name)| (tick.to_string(), name.as_str())).unzip();
        let (ticks, columns) = (ticks.join(";"), columns.join(";"));
        format!(
            r#"<figure class="heat" data-ticks="{ticks}" data-columns="{columns}" data-axis="{}" data-unit="{}" data-floor="{}" data-least="{MIN_POWER}">
<div class="grids"><ol>{}</ol>{}</div>
<noscript>This map needs JavaScript.</noscript></figure>
"#,
            self.axis,
            self.unit,
            self.floor.map(|power| power.to_string()).unwrap_or_default(),
            self.rows.iter().map(label).collect::<String>(),
            self.grids.iter().map(grid).collect::<String>(),
        )
    }
}

/// Layers against tokens, in at most `cells` cells. Where tokens share a cell, it shows the worst.
pub(super) fn of_layers(table: &ErrorTable, cells: usize) -> Option<String> {
    let errors = |map: usize| table.rows.iter().map(move |row| &row.by_token[map]);
    let is_known = |&map: &usize| errors(map).flatten().any(|error| !error.is_nan());
    let maps = Vec::from_iter((0..table.maps.len()).filter(is_known));
    let (tokens, rows) = (table.places.len(), maps.len() * table.rows.len());
    // Naming a column takes as much room as this many cells.
    let run = tokens.div_ceil((cells / (rows + 24)).clamp(1, MAX_COLUMNS)).max(1);
    let column = |places: &[(usize, usize)]| match *places {
        [(_, first), .., (_, last)] => (first, format!("the worst of positions {first} to {last}")),
        _ => (places[0].1, format!("step {}, position {}", places[0].0, places[0].1)),
    };
    let row = |errors: &Vec<f32>| errors.chunks(run).flat_map(cell).collect();
    let grids = Grids {
        rows: table.rows.iter().map(|row| (row.name.clone(), row.is_wrong)).collect(),
        columns: table.places.chunks(run).map(column).collect(),
        axis: "position",
        unit: "relative error",
        grids: maps.iter().map(|&map| (table.maps[map], errors(map).map(row).collect())).collect(),
        floor: None,
    };
    (rows > 0 && tokens > 0).then(|| grids.html())
}

/// Tokens against the columns of one tensor. If its op `was_replayed`, the errors are in units of its rounding.
pub(super) fn of_tensor(picture: &Picture, was_replayed: bool) -> String {
    let column = |first: usize| match (first + picture.run()).min(picture.width) - 1 {
        last if last == first => (first, format!("column {first}")),
        last => (first, format!("the worst of columns {first} to {last}")),
    };
    let cells = picture.rows.iter().map(|(_, errors)| errors.chunks(1).flat_map(cell).collect());
    Grids {
        rows: picture.rows.iter().map(|(position, _)| (format!("position {position}"), false)).collect(),
        columns: (0..picture.width).step_by(picture.run()).map(column).collect(),
        axis: "column",
        unit: if was_replayed { "times what rounding explains" } else { "error over the token's RMS" },
        grids: vec![("Where it is wrong", cells.collect())],
        // Errors far below the worst are rounding, and would only blur the pattern.
        floor: Some((picture.worst.2.min(1e4).log10().floor() as i32).saturating_sub(3).clamp(-9, 0)),
    }
    .html()
}
