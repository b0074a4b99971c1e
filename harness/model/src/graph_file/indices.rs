//! A list of indices, in which a regular run is written as its start, shape and strides.

use serde_json::{Value, json};

use super::json::{self, Budget, Object, Parsed};

pub fn read(value: &Value, budget: &Budget) -> Parsed<Vec<usize>> {
    let mut indices = Vec::new();
    for item in json::items(value)? {
        if item.is_object() {
            indices.extend(read_run(&Object::new(item)?, budget)?);
        } else {
            budget.spend(1)?;
            indices.push(json::whole(item)?);
        }
        // The budget refuses a list of this length, and has the words for that.
        if indices.len() > json::MAX_LENGTH {
            budget.spend(indices.len())?;
        }
    }
    Ok(indices)
}

fn read_run(run: &Object, budget: &Budget) -> Parsed<Vec<usize>> {
    let stride = |value: &Value| {
        let stride = value.as_i64().and_then(|stride| i32::try_from(stride).ok());
        stride.map(i64::from).ok_or_else(|| json::mismatch(value, "a whole number"))
    };
    let (start, shape) = (run.required("start", json::whole)?, run.required("shape", json::shape)?);
    let strides = run.required("strides", |value| json::list(value, stride))?;
    run.finish()?;
    if strides.len() != shape.len() {
        return Err("a run needs one stride for each axis of its shape".to_owned());
    }
    budget.spend(json::count(&shape))?;
    let mut indices = vec![start as i64];
    for (&length, &stride) in shape.iter().zip(&strides) {
        let line = |first: i64| (0..length as i64).map(move |step| first + step * stride);
        indices = indices.into_iter().flat_map(line).collect();
    }
    let index = |index: i64| usize::try_from(index).map_err(|_| format!("a run reaches the index {index}"));
    indices.into_iter().map(index).collect()
}

/// Consecutive indices become one run, and so do such runs of one length at equal distances.
pub fn write(indices: &[usize]) -> Value {
    let lines = Vec::from_iter(indices.chunk_by(|a, b| a + 1 == *b).map(|line| (line[0] as i64, line.len())));
    let (mut rest, mut items) = (&lines[..], Vec::new());
    while let [(start, length), later @ ..] = rest {
        let stride = later.first().map_or(0, |(next, _)| next - start);
        let follows = |&(count, line): &(i64, &(i64, usize))| *line == (start + count * stride, *length);
        let count = (0..).zip(rest).take_while(follows).count();
        items.push(match (count, length) {
            (1, 1) => json!(start),
            (1, _) => json!({ "start": start, "shape": [length], "strides": [1] }),
            (_, 1) => json!({ "start": start, "shape": [count], "strides": [stride] }),
            _ => json!({ "start": start, "shape": [count, length], "strides": [stride, 1] }),
        });
        rest = &rest[count..];
    }
    items.into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Budget, read, write};

    #[test]
    fn a_run_counts_in_row_major_order() {
        let list = json!([7, { "start": 10, "shape": [2, 2, 3], "strides": [100, 0, -2] }]);
        assert_eq!(
            read(&list, &Budget::new()).unwrap(),
            [7, 10, 8, 6, 10, 8, 6, 110, 108, 106, 110, 108, 106]
        );
    }

    #[test]
    fn what_is_written_reads_the_same() {
        assert_eq!(
            write(&[4, 5, 6, 14, 15, 16]),
            json!([{ "start": 4, "shape": [2, 3], "strides": [10, 1] }])
        );
        // Every list of five indices below 4.
        for digits in 0..4_usize.pow(5) {
            let indices = Vec::from_iter((0..5).map(|place| digits >> (2 * place) & 3));
            assert_eq!(read(&write(&indices), &Budget::new()).unwrap(), indices);
        }
    }
}
