//! The op of a node. [`Op::from_fields`] asks for its keys, so nothing here knows any op.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use layerdiff_core::{Field, FieldSource, Op, Weight};
use serde_json::Value;

use super::indices;
use super::json::{self, Budget, Object, Parsed};
use super::matrix::Matrix;
use super::tensors::Tensors;
use super::vector::{self, Vector};

/// The most values in the state that an op keeps for one position.
const MAX_STATE: usize = 1 << 28;

/// The op `name`, made of the keys of `node` that have not been read yet, and the width that it gives for `inputs`.
pub fn read_op(
    name: &str,
    node: &Object,
    inputs: &[usize],
    tensors: &mut Tensors,
    budget: &Budget,
) -> Parsed<(Op, usize)> {
    let (vectors, templates, problem) = Default::default();
    let fields = Fields { node, tensors: RefCell::new(tensors), budget, vectors, templates, problem };
    let op = Op::from_fields(name, &fields);
    let op = fields.problem.take().map_or(op, Err)?;
    let unfit = || format!("with these keys, {name} cannot take inputs of the widths {inputs:?}");
    let width = op.output_width(inputs).ok_or_else(unfit)?;
    if width > json::MAX_LENGTH || op.state_lengths(1).iter().any(|&length| length > MAX_STATE) {
        return Err("its result or its state is larger than that of any real model".to_owned());
    }
    let unread = node.unread();
    let own = op.fields();
    if let Some(key) = unread.iter().find(|&key| own.iter().all(|(own, _)| own != key)) {
        return Err(json::unknown_key(key));
    }
    for (key, field) in own {
        if let Field::Derived(values) = &field {
            budget.spend(values.len())?;
        }
        node.optional(key, |value| check(value, &field, unread.contains(&key)))?;
    }
    Ok((op, width))
}

/// Refuses a `value` that is not the op's `field`: one of another type, or one that the op has passed over.
fn check(value: &Value, field: &Field, is_unread: bool) -> Parsed<()> {
    let is_same = match field {
        Field::Count(count) => json::number(value)? == *count as f64,
        Field::Number(_) if value.is_object() => !is_unread,
        Field::Number(number) => json::number(value)? == *number,
        Field::Flag(flag) => json::flag(value)? == *flag,
        Field::Matrices(all) => value.as_array().is_none_or(|listed| listed.len() == all.len()),
        Field::Derived(_) => true,
        _ => !is_unread,
    };
    if is_same { Ok(()) } else { Err(format!("{} does not fit the node's other keys", json::quoted(value))) }
}

struct Fields<'a, 'file> {
    node: &'a Object<'file>,
    tensors: RefCell<&'a mut Tensors>,
    budget: &'a Budget,
    /// An op asks for a vector's shape and for its values, and for a template once for each expert.
    vectors: RefCell<BTreeMap<String, Rc<Vector>>>,
    templates: RefCell<BTreeMap<String, Rc<Matrix<'file>>>>,
    /// What was wrong with a vector whose shape was asked for, as that call cannot fail.
    problem: RefCell<Option<String>>,
}

impl Fields<'_, '_> {
    fn vector(&self, key: &str) -> Parsed<Rc<Vector>> {
        let read = |value| vector::read(value, &mut self.tensors.borrow_mut(), self.budget);
        remembered(&self.vectors, key, || self.node.required(key, read))
    }

    /// The matrix of one `expert`, from a list of them or from a template.
    fn expert(&self, key: &str, expert: usize) -> Parsed<Weight> {
        let tensors = &mut self.tensors.borrow_mut();
        self.node.required(key, |value| match value.as_array() {
            Some(all) => {
                let own = all.get(expert).ok_or_else(|| format!("it lists only {} matrices", all.len()))?;
                Matrix::read(own, self.budget, 0)?.load(None, tensors, self.budget)
            }
            None => remembered(&self.templates, key, || Matrix::read(value, self.budget, 0))?.load(
                Some(expert),
                tensors,
                self.budget,
            ),
        })
    }
}

fn remembered<T>(
    all: &RefCell<BTreeMap<String, Rc<T>>>,
    key: &str,
    make: impl FnOnce() -> Parsed<T>,
) -> Parsed<Rc<T>> {
    if let Some(known) = all.borrow().get(key) {
        return Ok(known.clone());
    }
    let made = Rc::new(make()?);
    all.borrow_mut().insert(key.to_owned(), made.clone());
    Ok(made)
}

impl FieldSource for Fields<'_, '_> {
    fn text(&self, key: &str) -> Option<String> {
        Some(match self.node.value(key)? {
            Value::String(text) => text.clone(),
            // A count may be written as 64.0.
            Value::Number(number) if number.is_f64() => number.as_f64()?.to_string(),
            // A number may be learned, and is then a vector of one value.
            Value::Object(_) if self.shape(key)? == [1] => self.vector(key).ok()?.values[0].to_string(),
            other => json::quoted(other),
        })
    }

    fn shape(&self, key: &str) -> Option<Vec<usize>> {
        self.node.value(key)?;
        let vector = self.vector(key).map_err(|problem| _ = self.problem.borrow_mut().get_or_insert(problem));
        Some(vector.ok()?.shape.clone())
    }

    fn floats(&self, key: &str) -> Parsed<Arc<[f32]>> {
        Ok(self.vector(key)?.values.iter().map(|&value| value as f32).collect())
    }

    fn indices(&self, key: &str) -> Parsed<Arc<[usize]>> {
        self.node.required(key, |value| indices::read(value, self.budget)).map(Arc::from)
    }

    fn matrix(&self, key: &str) -> Parsed<Weight> {
        if let Some((key, Ok(expert))) = key.rsplit_once('.').map(|(key, index)| (key, index.parse())) {
            return self.expert(key, expert);
        }
        let tensors = &mut self.tensors.borrow_mut();
        self.node.required(key, |value| Matrix::read(value, self.budget, 0)?.load(None, tensors, self.budget))
    }

    fn invalid(&self, key: &str) -> String {
        match self.node.value(key) {
            Some(value) => format!("{key}: {} is not valid here", json::quoted(value)),
            None => format!("{key} is missing"),
        }
    }
}
