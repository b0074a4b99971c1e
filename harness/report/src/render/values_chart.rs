//! The values around a tensor's worst element: what the engine gave, against what was expected.

use super::cells::TableCell;
use super::markup::html_table;
use crate::Picture;
use crate::wording::number;

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 170.0;
/// Room for the labels at the left, and above and below the values.
const MARGIN: (f64, f64) = (76.0, 22.0);

/// Shapes tell the two apart, and not only colours.
pub(super) fn html(picture: &Picture) -> String {
    let (values, (position, worst, _)) = (&picture.values, picture.worst);
    let all = values.iter().flat_map(|&(_, got, expected)| [got, expected].map(f64::from));
    let finite = all.filter(|value| value.is_finite());
    let (low, high) = (finite.clone().fold(0.0, f64::min), finite.fold(0.0, f64::max));
    let y = |value: f64| {
        MARGIN.1 + (high - value) / (high - low).max(f64::MIN_POSITIVE) * (HEIGHT - 2.5 * MARGIN.1)
    };
    let (left, zero, foot) = (MARGIN.0, y(0.0), HEIGHT - 6.0);

    let mut shapes = format!(r#"<path class="axis" d="M{left} {zero:.1}H{WIDTH}"/>"#);
    for value in [low, high] {
        let (x, y, label) = (left - 6.0, y(value) + 4.0, number(value));
        shapes += &format!(r#"<text x="{x}" y="{y:.1}" text-anchor="end">{label}</text>"#);
    }
    let mut rows = vec![["column", "got", "expected"].map(TableCell::text).into()];
    for (index, &(column, got, expected)) in values.iter().enumerate() {
        let x = left + (index as f64 + 0.5) * (WIDTH - left) / values.len() as f64;
        let [to, from] = [got, expected].map(|value| value.is_finite().then(|| y(value.into())));
        if column == worst {
            shapes += &format!(r#"<rect class="worst" x="{:.1}" width="18" height="{HEIGHT}"/>"#, x - 9.0);
        }
        if column == worst || index % 6 == 0 && column.abs_diff(worst) > 2 {
            shapes += &format!(r#"<text x="{x:.1}" y="{foot}" text-anchor="middle">{column}</text>"#);
        }
        shapes.extend(
            from.zip(to).map(|(from, to)| format!(r#"<path class="gap" d="M{x:.1} {from:.1}V{to:.1}"/>"#)),
        );
        shapes.extend(from.map(|y| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="5"/>"#)));
        shapes += &match to {
            Some(y) => format!(r#"<path class="got" d="M{:.1} {:.1}l7 7m0-7l-7 7"/>"#, x - 3.5, y - 3.5),
            None => format!(r#"<text x="{x:.1}" y="12" text-anchor="middle">!</text>"#),
        };
        rows.push(
            [column.to_string(), number(got.into()), number(expected.into())].map(TableCell::Text).into(),
        );
    }
    let table = html_table("", &rows);
    format!(
        r#"<figure class="values"><h4>Got against expected, by column, at position {position}</h4>
<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="The values around column {worst}. The table below lists them.">{shapes}</svg>
<figcaption><b class="got">×</b> got, <b>○</b> expected, <b>!</b> NaN or infinity. The band marks the worst element.</figcaption>
<details><summary>These values as a table</summary>{table}</details></figure>
"#
    )
}
