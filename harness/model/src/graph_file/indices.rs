//! A list of indices, in which a regular run is written as its start, shape and strides.

use serde_json::Value;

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
