//! A small tensor of an op, as an expression of the checkpoint's tensors.

use layerdiff_core::{Binary, Unary};
use serde_json::Value;

use super::indices;
use super::json::{self, Budget, Object, Parsed};
use super::tensors::Tensors;

/// The value of an expression, in row-major order.
pub struct Vector {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn read(value: &Value, tensors: &mut Tensors, budget: &Budget) -> Parsed<Vector> {
    let mut reader = Reader { tensors, budget };
    if value.get("reshape").is_none() {
        let values = reader.values(value, 0)?;
        return Ok(Vector { shape: vec![values.len()], values });
    }
    let object = Object::new(value)?;
    let shape = object.required("reshape", json::shape)?;
    let values = reader.operand(&object, 0)?;
    object.finish()?;
    if json::count(&shape) != values.len() {
        return Err(format!("{} values cannot have the shape {shape:?}", values.len()));
    }
    Ok(Vector { shape, values })
}

struct Reader<'a> {
    tensors: &'a mut Tensors,
    budget: &'a Budget,
}

impl Reader<'_> {
    fn values(&mut self, value: &Value, depth: usize) -> Parsed<Vec<f64>> {
        let values = match value {
            Value::Array(numbers) => {
                self.budget.spend(numbers.len()).and_then(|()| json::list(value, json::number))
            }
            Value::Object(_) => self.expression(&Object::new(value)?, json::deeper(depth)?),
            _ => Err(json::mismatch(value, "a vector")),
        }?;
        if values.is_empty() { Err("a vector is empty".to_owned()) } else { Ok(values) }
    }

    fn expression(&mut self, object: &Object, depth: usize) -> Parsed<Vec<f64>> {
        let values = if let Some(name) = object.optional("tensor", json::text)? {
            let shape = object.required("shape", json::shape)?;
            self.budget.spend(json::count(&shape))?;
            self.tensors.values(name, &shape)?.into_iter().map(f64::from).collect()
        } else if let Some(value) = object.optional("fill", json::number)? {
            let length = object.required("length", json::size)?;
            self.budget.spend(length)?;
            vec![value; length]
        } else if let Some(indices) = object.optional("take", |value| indices::read(value, self.budget))? {
            let all = self.operand(object, depth)?;
            let missing = |index| format!("take: a vector of {} values has no index {index}", all.len());
            indices
                .into_iter()
                .map(|at| all.get(at).copied().ok_or_else(|| missing(at)))
                .collect::<Parsed<_>>()?
        } else if let Some(parts) = object.optional("join", json::items)? {
            let parts: Vec<_> = parts.iter().map(|part| self.values(part, depth)).collect::<Parsed<_>>()?;
            self.budget.spend(parts.iter().map(Vec::len).sum())?;
            parts.concat()
        } else if let Some(function) = object.optional("function", json::text)? {
            self.apply(function, object.required("of", json::items)?, depth)?
        } else {
            return Err("a vector needs one of the keys tensor, fill, take, join and function".to_owned());
        };
        object.finish().map(|()| values)
    }

    fn operand(&mut self, object: &Object, depth: usize) -> Parsed<Vec<f64>> {
        self.values(object.required("of", Ok)?, depth)
    }

    fn apply(&mut self, function: &str, operands: &[Value], depth: usize) -> Parsed<Vec<f64>> {
        let is_one = |value: &Value| value.as_f64() == Some(1.0);
        if let ("add", [a, b]) = (function, operands)
            && let Some(tensor) = [(a, b), (b, a)].into_iter().find_map(|(x, one)| is_one(one).then_some(x))
            && tensor["tensor"].as_str().is_some_and(|name| self.tensors.has_one_added(name))
        {
            return self.values(tensor, depth);
        }
        let unknown = |_| {
            format!("there is no function {} of {} values", json::quoted(&function.into()), operands.len())
        };
        let mut read = |value: &Value| match value {
            Value::Number(_) => json::number(value).map(|number| vec![number]),
            _ => self.values(value, depth),
        };
        // A NaN or an infinity that a stored tensor already has is left for the judge to report.
        let held = |operands: &[f64], result: f64| {
            let is_new = !(result as f32).is_finite() && operands.iter().all(|x| x.is_finite());
            let problem = || format!("{function} of {operands:?} gives no number that f32 can hold");
            if is_new { Err(problem()) } else { Ok(result) }
        };
        match operands {
            [x] => {
                let function: Unary = function.parse().map_err(unknown)?;
                read(x)?.into_iter().map(|x| held(&[x], function.apply(x))).collect()
            }
            [first, second] => {
                let function: Binary = function.parse().map_err(unknown)?;
                let (a, b) = (read(first)?, read(second)?);
                if a.len() != b.len() && !first.is_number() && !second.is_number() {
                    return Err(format!("{function} cannot take {} and {} values", a.len(), b.len()));
                }
                let pairs = a.iter().cycle().zip(b.iter().cycle()).take(a.len().max(b.len()));
                pairs.map(|(&a, &b)| held(&[a, b], function.apply(a, b))).collect()
            }
            _ => Err("a function takes a list of one or two operands".to_owned()),
        }
    }
}
