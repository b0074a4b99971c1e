//! The values around a tensor's worst element: what the engine gave, against what was expected.

use crate::Picture;
use crate::render::cells::TableCell;
use crate::render::markup::html_table;
use crate::wording::number;

const HEIGHT: f64 = 170.0;
/// Room above and below the values.
const MARGIN: f64 = 22.0;

/// Shapes tell the two apart, and not only colours.
pub(super) fn html(picture: &Picture) -> String {
    let (values, (position, worst, _)) = (&picture.values, picture.worst);
    let all = values.iter().flat_map(|&(_, got, expected)| [got, expected].map(f64::from));
    let finite = all.filter(|value| value.is_finite());
    let (low, high) = (finite.clone().fold(0.0, f64::min), finite.fold(0.0, f64::max));
    let y =
        |value: f64| MARGIN + (high - value) / (high - low).max(f64::MIN_POSITIVE) * (HEIGHT - 2.5 * MARGIN);
    let (zero, foot) = (y(0.0), HEIGHT - 6.0);

    let mut shapes = format!(r#"<line class="axis" x2="100%" y1="{zero:.1}" y2="{zero:.1}"/>"#);
    for value in [low, high] {
        let (y, label) = (y(value) + 4.0, number(value));
        shapes += &format!(r#"<text x="-6" y="{y:.1}" text-anchor="end">{label}</text>"#);
    }
    let mut rows = vec![["column", "got", "expected"].map(TableCell::text).into()];
    for (index, &(column, got, expected)) in values.iter().enumerate() {
        // Each column has an origin of its own, so that the chart takes any width and its text keeps its size.
        shapes += &format!(r#"<svg x="{:.2}%">"#, 100.0 * (index as f64 + 0.5) / values.len() as f64);
        let [to, from] = [got, expected].map(|value| value.is_finite().then(|| y(value.into())));
        if column == worst {
            shapes += &format!(r#"<path class="worst" d="M0 0V{HEIGHT}"/>"#);
        }
        if column == worst || index % 8 == 0 && column.abs_diff(worst) > 5 {
            shapes += &format!(r#"<text y="{foot}" text-anchor="middle">{column}</text>"#);
        }
        shapes.extend(
            from.zip(to).map(|(from, to)| format!(r#"<path class="gap" d="M0 {from:.1}V{to:.1}"/>"#)),
        );
        shapes.extend(from.map(|y| format!(r#"<circle cy="{y:.1}" r="5"/>"#)));
        shapes += &match to {
            Some(y) => format!(r#"<path class="got" d="M-3.5 {:.1}l7 7m0-7l-7 7"/>"#, y - 3.5),
            None => r#"<text y="12" text-anchor="middle">!</text>"#.to_owned(),
        };
        shapes += "</svg>";
        rows.push(
            [column.to_string(), number(got.into()), number(expected.into())].map(TableCell::Text).into(),
        );
    }
    let table = html_table("", &rows);
    format!(
        r#"<figure class="values"><h4>Got against expected, by column, at position {position}</h4>
<svg height="{HEIGHT}" role="img" aria-label="The values around column {worst}. The table below lists them.">{shapes}</svg>
<figcaption><b class="got">×</b> got, <b>○</b> expected, <b>!</b> NaN or infinity. The band marks the worst element.</figcaption>
<details><summary>These values as a table</summary>{table}</details></figure>
"#
    )
}
