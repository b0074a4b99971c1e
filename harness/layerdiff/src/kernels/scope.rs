//! What the names in a launch file stand for, in one case or in one step of it.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::Op;
use layerdiff_model::StoredTensor;
use layerdiff_trace::Dtype;
use ndarray::ArrayView2;

use super::expression::{Expression, Names, NoValue, Value};
use super::launch::{At, Description, Stop};
use super::memory::Arrangement;
use super::numbers::{decode, scalar_of};
use super::settings::Settings;

/// The gaps of a strided operand are multiples of this many values. That is 16 bytes or more, on which a kernel that
/// loads vectors may rely.
const GAP: usize = 8;

/// One step's tokens and operands.
pub(super) struct Step<'a> {
    pub start: usize,
    pub token_ids: &'a [u32],
    /// The inputs, and then the outputs with what they hold beforehand. Keys and values have a row for every position so far.
    pub operands: Vec<(&'static str, ArrayView2<'a, f32>)>,
    /// Whether operands have the offsets and the gaps that the launch file can tell the kernel of.
    pub is_strided: bool,
}

/// The values and tensors that have names.
pub(super) struct Scope<'a> {
    pub file: &'a Description,
    pub settings: &'a Settings,
    values: BTreeMap<String, Value>,
    /// Those that follow from the step's positions.
    pub tensors: BTreeMap<&'static str, StoredTensor>,
    pub operands: BTreeMap<&'static str, (ArrayView2<'a, f32>, Arrangement)>,
}

impl<'a> Scope<'a> {
    /// Without a step, the names that only a step has are [pending](NoValue::Pending).
    pub fn new(file: &'a Description, settings: &'a Settings, step: Option<Step<'a>>) -> Result<Self, Stop> {
        let (values, tensors, operands) = Default::default();
        let mut scope = Self { file, settings, values, tensors, operands };
        settings.sizes(file).into_iter().for_each(|(name, size)| scope.set(name, size));
        step.into_iter().try_for_each(|step| scope.add_step(step))?;
        // Such a name would count as the op's, although the kernel gets something else.
        let own = file.values.iter().map(|(name, at)| (name, at.line));
        let mut own = own.chain(file.tables.iter().map(|(name, at)| (name, at.line)));
        if let Some((name, line)) = own.find(|(name, _)| scope.operands.is_empty() && scope.op_has(name)) {
            let value = format!("{} has `{name}` already; choose another name", file.op.value);
            return Err(Stop::Misfit(At { line, value }));
        }
        for (name, expression) in &file.values {
            match expression.value.value(&scope) {
                Err(NoValue::Pending) => {}
                value => _ = scope.values.insert(name.clone(), expression.check(value)?),
            }
        }
        Ok(scope)
    }

    fn set(&mut self, name: &str, size: usize) {
        self.values.entry(name.to_owned()).or_insert(Value::Number(size as f64));
    }

    fn add_step(&mut self, Step { start, token_ids, operands, is_strided }: Step<'a>) -> Result<(), Stop> {
        let ((_, first), (_, last)) = (operands[0], operands[operands.len() - 1]);
        let head_dim = self.value("head_dim").ok().and_then(|value| value.to_string().parse().ok());
        let end = start + token_ids.len();
        for (name, size) in
            [("tokens", last.nrows()), ("start", start), ("keys", end), ("width", first.ncols())]
        {
            self.set(name, size);
        }
        if let Some(head_dim) = head_dim.filter(|_| self.settings.number("heads").is_none()) {
            self.set("heads", first.ncols() / head_dim);
        }
        let file = self.file;
        for (name, values) in operands {
            let of_values = self.settings.number("value_dim").filter(|_| matches!(name, "v" | "y"));
            let run = of_values.map(|size| size as usize).or(head_dim);
            let (rows, width) = values.dim();
            let head_dim = run.filter(|run| width.is_multiple_of(*run)).unwrap_or(width);
            // An output in place lies as its input does, under whichever name the file asks for that.
            let buffer = file.buffer_of(name);
            if self.operands.get(buffer).is_some_and(|(input, _)| input.dim() != values.dim()) {
                return Err(file
                    .op
                    .misfit(format!("`{name}` cannot overwrite `{buffer}`, which has another shape")));
            }
            let sharers = || file.signature.operands().filter(|other| file.buffer_of(other) == buffer);
            let index = file.signature.operands().position(|each| each == buffer).unwrap_or_default();
            let gap = |part: &str| {
                let is_told = sharers().any(|name| file.uses(&format!("{name}.{part}")));
                if is_strided && is_told { GAP * (index + 1) } else { 0 }
            };
            let (stride, head_stride) =
                match sharers().any(|name| file.heads_first.iter().any(|each| each == name)) {
                    true => (head_dim, rows * head_dim + gap("head_stride")),
                    false => (width + gap("stride"), head_dim),
                };
            let (heads, offset) = (width / head_dim, gap("offset"));
            for (part, size) in
                [("width", width), ("stride", stride), ("head_stride", head_stride), ("offset", offset)]
            {
                self.set(&format!("{name}.{part}"), size);
            }
            self.operands
                .insert(name, (values, Arrangement { rows, heads, head_dim, offset, stride, head_stride }));
        }
        let indices = |values: Vec<u32>| {
            let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())).into();
            StoredTensor { dtype: Dtype::U32, shape: vec![values.len()], bytes }
        };
        self.tensors.insert("positions", indices((start as u32..end as u32).collect()));
        self.tensors.insert("token_ids", indices(token_ids.to_vec()));
        for (name, wave) in [("cos", f64::cos as fn(f64) -> f64), ("sin", f64::sin)] {
            let table = self.file.uses(name).then(|| rotations(&self.settings.op, start..end, wave));
            self.tensors.extend(table.flatten().map(|table| (name, table)));
        }
        Ok(())
    }

    /// Whether the op has a value or a tensor of this name, in this case or in others.
    fn op_has(&self, name: &str) -> bool {
        self.names().iter().any(|known| known == name) || self.settings.lacks(name)
    }

    /// Whether the op has this name, or the file defines it.
    pub fn knows(&self, name: &str) -> bool {
        self.op_has(name)
            || self.file.tables.contains_key(name)
            || self.file.values.iter().any(|(own, _)| own == name)
    }

    /// The names that the op has in every step.
    pub fn names(&self) -> Vec<String> {
        let (op, operands) = (&self.settings.op, self.file.signature.operands());
        let mut names = vec!["tokens", "start", "keys", "width", "positions", "token_ids"];
        names.extend(self.value("head_dim").ok().map(|_| "heads"));
        names.extend(op.as_rope().into_iter().flat_map(|_| ["cos", "sin"]));
        names.extend(op.is_recurrent().then_some("state"));
        let parts = ["", ".width", ".stride", ".head_stride", ".offset"];
        let fields =
            self.values.keys().chain(self.settings.values.keys()).chain(self.settings.tensors.keys());
        let of_operands = operands.flat_map(|name| parts.map(|part| format!("{name}{part}")));
        names.into_iter().map(str::to_owned).chain(fields.cloned()).chain(of_operands).collect()
    }

    /// A weight, or a tensor that follows from the positions.
    pub fn stored(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name).or(self.settings.tensors.get(name))
    }

    /// Whether a condition holds. One that waits for a step may yet hold.
    pub fn meets(&self, condition: Option<&At<Expression>>) -> Result<bool, Stop> {
        match condition.map(|condition| (condition, condition.value.number(self))) {
            None | Some((_, Err(NoValue::Pending))) => Ok(true),
            Some((condition, value)) => Ok(condition.check(value)? != 0.0),
        }
    }

    /// Whether only a step will tell if the op has this input.
    fn may_be_operand(&self, name: &str) -> bool {
        self.operands.is_empty() && self.file.signature.inputs.contains(&name)
    }

    fn missing(&self, name: &str) -> NoValue {
        match self.operands.is_empty() {
            true => NoValue::Pending,
            false => NoValue::Invalid(format!("`{name}` has no value here")),
        }
    }
}

impl Names for Scope<'_> {
    /// As a number, a tensor is 1, and an option that the case does not have is 0.
    fn value(&self, name: &str) -> Result<Value, NoValue> {
        match self.values.get(name).or(self.settings.values.get(name)) {
            Some(value) => Ok(value.clone()),
            None if self.stored(name).is_some() || self.operands.contains_key(name) => Ok(Value::Number(1.0)),
            None if self.settings.lacks(name) && !self.may_be_operand(name) => Ok(Value::Number(0.0)),
            None => Err(self.missing(name)),
        }
    }

    fn element(&self, tensor: &str, index: &[f64]) -> Result<f64, NoValue> {
        let place = |shape: &[usize]| {
            let is_inside =
                |(&at, &size): (&f64, &usize)| at.fract() == 0.0 && (0.0..size as f64).contains(&at);
            let place =
                index.iter().zip(shape).fold(0, |place, (&at, size)| place * size + (at as usize).min(*size));
            let is_valid = index.len() == shape.len() && index.iter().zip(shape).all(is_inside);
            is_valid.then_some(place).ok_or_else(|| {
                NoValue::Invalid(format!("`{tensor}` has the shape {shape:?}, and so no element {index:?}"))
            })
        };
        if let Some((values, _)) = self.operands.get(tensor) {
            let place = place(values.shape())?;
            return Ok(values[(place / values.ncols(), place % values.ncols())].into());
        }
        let StoredTensor { dtype, shape, bytes } = self.stored(tensor).ok_or_else(|| self.missing(tensor))?;
        let scalar = scalar_of(*dtype);
        Ok(decode(scalar, &bytes[place(shape)? * scalar.bytes()..][..scalar.bytes()])[0])
    }
}

/// The cosine or the sine of each pair's angle at each position, times the amplitude.
fn rotations(op: &Op, positions: Range<usize>, wave: fn(f64) -> f64) -> Option<StoredTensor> {
    let op = op.as_rope()?;
    let (frequencies, mut bytes) = (op.frequencies(), Vec::new());
    for position in positions.clone() {
        let angles =
            frequencies.at(position, positions.end).iter().map(|each| (position as f64 + op.offset) * each);
        bytes.extend(angles.flat_map(|angle| (op.amplitude * wave(angle)).to_le_bytes()));
    }
    let shape = vec![positions.len(), op.rope.rotary_dim / 2];
    Some(StoredTensor { dtype: Dtype::F64, shape, bytes: bytes.into() })
}
