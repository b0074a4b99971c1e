//! What a measurement found, as a grid that `page.js` draws.

use crate::ValueMap;
use crate::render::markup::markup;

pub(super) fn html(map: &ValueMap) -> String {
    let (rows, columns) = (map.rows.labels.iter(), map.columns.labels.iter());
    let (rows, columns) = (rows.take(ValueMap::MAX_ROWS), columns.take(ValueMap::MAX_COLUMNS));
    if rows.len() == 0 || columns.len() == 0 {
        return String::new();
    }
    let of_row = |row: usize| {
        let values = map.values.get(row).into_iter().flatten().take(columns.len());
        Vec::from_iter(values.map(|&value| cell(value))).join(",")
    };
    let cells = Vec::from_iter((0..rows.len()).map(of_row)).join(" ");
    let labels: String =
        rows.map(|row| format!("<li>{} {}</li>", markup(&map.rows.name), markup(row))).collect();
    // An escaped text has no tab, so that can stand between the labels.
    let ticks = Vec::from_iter(columns.map(|column| markup(column))).join("&#9;");
    let [title, axis, unit] = [&map.title, &map.columns.name, &map.unit].map(|text| markup(text));
    format!(
        r#"<figure class="measured" data-ticks="{ticks}" data-axis="{axis}" data-unit="{unit}" data-right="{}">
<div class="grids"><ol>{labels}</ol><div class="grid"><h4>{title}</h4><canvas tabindex="0" role="img" aria-label="{title}. The arrow keys read its cells." data-cells="{cells}"></canvas></div></div>
<noscript>This map needs JavaScript.</noscript></figure>
"#,
        map.right
    )
}

/// Three digits, as JavaScript reads them. A value that is not known is left out.
fn cell(value: f32) -> String {
    match value {
        _ if value.is_nan() => String::new(),
        _ if value.is_infinite() => format!("{}Infinity", if value < 0.0 { "-" } else { "" }),
        _ if value.fract() == 0.0 && value.abs() < 1e3 => value.to_string(),
        _ => format!("{value:.2e}"),
    }
}
