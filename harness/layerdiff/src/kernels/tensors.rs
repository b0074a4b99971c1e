//! Puts each tensor that a launch file passes into a buffer, in the type and the order that the file asks for.

use std::collections::BTreeMap;

use layerdiff_core::{Bytes, Precision};
use layerdiff_gpu::runner::Scalar;
use layerdiff_model::StoredTensor;

use super::expression::{Names, NoValue, Value};
use super::launch::{At, Stop};
use super::memory::{Arrangement, Memory, NAN_BYTE, Placed};
use super::numbers::{decode, encode, is_float, scalar_of};
use super::parts::{Table, Type};
use super::scope::Scope;

/// The most values in a buffer that a launch file defines.
const MAX_TABLE: f64 = (1 << 26) as f64;

/// A tensor as a kernel gets it.
pub(super) type Converted = (Placed, Bytes);

/// The weights that the file passes, by name. They are the same in every step.
pub(super) fn weights(scope: &Scope, precision: Precision) -> Result<BTreeMap<String, Converted>, Stop> {
    let mut all = BTreeMap::new();
    for (name, given) in &scope.file.passed {
        if let Some(tensor) = scope.stored(name) {
            all.insert(name.clone(), convert(scope, name, tensor, given, precision)?);
        } else if scope.settings.lacks(name)
            && !scope.file.read.contains_key(name)
            && !scope.file.signature.inputs.contains(&name.as_str())
        {
            return Err(Stop::Declined(format!("the kernel takes `{name}`, which the case does not have")));
        }
    }
    Ok(all)
}

fn convert(
    scope: &Scope,
    name: &str,
    tensor: &StoredTensor,
    given: &At<Option<Type>>,
    precision: Precision,
) -> Result<Converted, Stop> {
    let (stored, is_of_matrix) = (scalar_of(tensor.dtype), scope.settings.is_of_matrix(name));
    let is_packed = is_of_matrix && !is_float(stored);
    let element = match given.value {
        _ if is_packed => stored,
        None if !is_float(stored) => Scalar::I32,
        wanted => wanted.unwrap_or(Type::Activations).scalar(precision),
    };
    let may_round = scope.file.allow.iter().any(|rounding| rounding.is_of_weights());
    if is_of_matrix && ![stored, Scalar::F32, Scalar::F64].contains(&element) && !may_round {
        return Err(Stop::Declined(format!("`{name}` is {stored}, and the kernel takes it as {element}")));
    } else if !is_of_matrix && stored == Scalar::F32 {
        check_width(name, given, element, precision, scope)?;
    }
    let bytes = match element == stored {
        true => tensor.bytes.clone(),
        false => {
            encode(element, decode(stored, &tensor.bytes)).map_err(|problem| given.misfit(problem))?.into()
        }
    };
    let arrangement = Arrangement::flat(bytes.len() / element.bytes());
    Ok((Placed { name: name.to_owned(), element, is_packed, is_written: false, arrangement }, bytes))
}

/// Refuses a type that would round the activations, which is no fault of the kernel's, unless the file declares that.
fn check_width<T>(
    name: &str,
    at: &At<T>,
    element: Scalar,
    precision: Precision,
    scope: &Scope,
) -> Result<(), Stop> {
    let holds_all = [Type::Activations.scalar(precision), Scalar::F32, Scalar::F64].contains(&element);
    let is_declared =
        scope.file.allow.iter().any(|rounding| layerdiff_judge::affects(rounding, &scope.settings.op));
    if holds_all || is_float(element) && is_declared {
        return Ok(());
    }
    let remedy = format!("take {precision} out of `types`, or declare the rounding in `allow`");
    Err(at.misfit(format!("`{name}` is {element}, which does not hold {precision} activations; {remedy}")))
}

/// The buffers of one step, each of which is made when a launch first asks for it.
pub(super) struct StepBuffers<'a, 'step> {
    pub scope: &'a Scope<'step>,
    pub precision: Precision,
    /// The index of each in the memory, starting with the weights and the state.
    pub indices: BTreeMap<String, usize>,
}

impl StepBuffers<'_, '_> {
    /// The index of the buffer for `name`, unless that is an option which the case does not have.
    pub fn index(&mut self, name: &str, memory: &mut Memory) -> Result<Option<usize>, Stop> {
        let (scope, given) = (self.scope, &self.scope.file.passed[name]);
        let name = scope.file.buffer_of(name);
        if let Some(&index) = self.indices.get(name) {
            return Ok(Some(index));
        }
        let (tensor, bytes) = if let Some(table) = scope.file.tables.get(name) {
            self.table(name, table)?
        } else if scope.operands.contains_key(name) {
            self.operand(name, given)?
        } else if let Some(tensor) = scope.stored(name) {
            convert(scope, name, tensor, given, self.precision)?
        } else if scope.settings.lacks(name) {
            return match scope.file.read.contains_key(name) {
                true => Ok(None),
                false => {
                    Err(Stop::Declined(format!("the kernel takes `{name}`, which the case does not have")))
                }
            };
        } else {
            return Err(given
                .misfit(format!("`{name}` is a number, which needs its type first, as in \"u32: {name}\"")));
        };
        Ok(Some(*self.indices.entry(name.to_owned()).or_insert(memory.add(tensor, &bytes))))
    }

    fn operand(&self, name: &str, given: &At<Option<Type>>) -> Result<Converted, Stop> {
        let (file, &(values, arrangement)) = (self.scope.file, &self.scope.operands[name]);
        let is_output = file.signature.outputs.contains(&name);
        let are_ids = if is_output { self.scope.settings.op.gives_ids() } else { name.ends_with("ids") };
        let usual = if are_ids { Type::Fixed(Scalar::I32) } else { Type::Activations };
        let element = file.type_of(name).unwrap_or(usual).scalar(self.precision);
        if !are_ids {
            check_width(name, given, element, self.precision, self.scope)?;
        }
        let bytes = if file.zeroed.iter().any(|each| each == name) {
            vec![0; values.len() * element.bytes()]
        } else if is_output && !is_float(element) {
            vec![NAN_BYTE; values.len() * element.bytes()]
        } else {
            encode(element, values.iter().map(|&value| value.into()))
                .map_err(|problem| given.misfit(problem))?
        };
        let is_written = is_output || file.in_place.values().any(|input| input == name);
        Ok((
            Placed { name: name.to_owned(), element, is_packed: false, is_written, arrangement },
            bytes.into(),
        ))
    }

    fn table(&self, name: &str, table: &At<Table>) -> Result<Converted, Stop> {
        let Table { element, axes, formula } = &table.value;
        let shape = table
            .check(axes.iter().map(|(_, length)| length.number(self.scope)).collect::<Result<Vec<_>, _>>())?;
        let length: f64 = shape.iter().product();
        if shape.iter().any(|size| size.fract() != 0.0 || !(0.0..=MAX_TABLE).contains(size))
            || length > MAX_TABLE
        {
            return Err(table.misfit(format!(
                "a buffer cannot have the shape {shape:?}; it holds {MAX_TABLE} values at most"
            )));
        }
        let (element, length) = (element.scalar(self.precision), length as usize);
        let bytes = match formula {
            None => vec![NAN_BYTE; length * element.bytes()],
            Some(formula) => {
                let at = |index| {
                    formula.number(&Element { scope: self.scope, table: &table.value, shape: &shape, index })
                };
                let values = table.check((0..length).map(at).collect::<Result<Vec<_>, _>>())?;
                encode(element, values).map_err(|problem| table.misfit(problem))?
            }
        };
        // A kernel may use bytes as it likes, as for blocks that it has quantized itself.
        let (is_packed, arrangement) = (element == Scalar::U8, Arrangement::flat(length));
        let is_written = formula.is_none() || axes.iter().all(|(index, _)| index.is_none());
        Ok((Placed { name: name.to_owned(), element, is_packed, is_written, arrangement }, bytes.into()))
    }
}

/// The names in a table's formula, for one of its elements.
struct Element<'a> {
    scope: &'a dyn Names,
    table: &'a Table,
    shape: &'a [f64],
    /// In row-major order.
    index: usize,
}

impl Names for Element<'_> {
    fn value(&self, name: &str) -> Result<Value, NoValue> {
        let Some(axis) = self.table.axes.iter().position(|(index, _)| index.as_deref() == Some(name)) else {
            return self.scope.value(name);
        };
        let stride: f64 = self.shape[axis + 1..].iter().product();
        Ok(Value::Number((self.index / stride as usize % self.shape[axis] as usize) as f64))
    }

    fn element(&self, tensor: &str, index: &[f64]) -> Result<f64, NoValue> {
        self.scope.element(tensor, index)
    }
}
