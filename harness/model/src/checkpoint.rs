//! A checkpoint's tensors by canonical name, handed out as weights of the shapes that a family asks for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use layerdiff_core::{
    Affine, Bytes, Encoding, Fp8, Ggml, Microscaled, Precision, StoredTensor, Weight, canonical_path,
};
use safetensors::Dtype;

use crate::config::Config;
use crate::quantization::{Packing, Quantization};
use crate::{ModelError, Stored, StoredWeight};

pub const MISMATCH: &str = "check that config.json belongs to these weights";

/// A tensor with what an error message says about it.
struct Entry {
    file: PathBuf,
    /// As the file spells it.
    name: String,
    tensor: StoredTensor,
    /// The format of a quantized GGUF tensor, whose shape counts values and not bytes.
    blocks: Option<Ggml>,
    order: Order,
}

/// How a converter has moved the values of a tensor.
#[derive(Clone, Default)]
pub enum Order {
    #[default]
    Kept,
    /// Row `i` is stored as row `rows[i]`. There is one for each entry of the tensor's first axis.
    Rows(Vec<usize>),
    /// The stored column `i` is column `columns[i]`. They stay so, as a block may hold those of several heads.
    Columns(Arc<[usize]>),
}

/// A matrix whose row `i` is row `order[i]` of `parts`, laid one below the other. It stays mapped.
pub fn reordered(parts: &[Weight], order: &[usize]) -> Weight {
    Weight::reordered(parts, order, |rows| layerdiff_cpu::dequantize(rows).into_iter().collect())
        .expect("the order was made for the shapes of the parts")
}

impl Entry {
    fn error(&self, problem: String) -> ModelError {
        ModelError::Tensor { path: self.file.clone(), name: self.name.clone(), problem }
    }

    fn bytes(&self, shape: &[usize]) -> Result<Bytes, ModelError> {
        if self.tensor.shape != shape {
            return Err(self.error(format!("has shape {:?}, not {shape:?}; {MISMATCH}", self.tensor.shape)));
        }
        Ok(self.tensor.bytes.clone())
    }

    fn floats(&self, shape: &[usize]) -> Result<(Precision, Bytes), ModelError> {
        let precision = self.tensor.precision().ok_or_else(|| {
            self.error(format!(
                "has the unsupported type {}; convert it to f32, f16 or bf16",
                self.tensor.dtype
            ))
        })?;
        Ok((precision, self.bytes(shape)?))
    }

    fn bytes_of_type(&self, dtype: Dtype, shape: &[usize]) -> Result<Bytes, ModelError> {
        if self.tensor.dtype != dtype {
            let found = self.tensor.dtype;
            return Err(
                self.error(format!("has type {found}, but its format calls for {dtype}; convert it again"))
            );
        }
        self.bytes(shape)
    }
}

/// The tensors that no op has taken yet.
pub struct Checkpoint {
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
    quantization: Option<Quantization>,
}

impl Checkpoint {
    pub fn new(folder: &Path, config: &Config) -> Result<Self, ModelError> {
        Ok(Self { quantization: Quantization::read(config)?, ..Self::unquantized(folder) })
    }

    /// One that hands out dense weights only.
    pub fn unquantized(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), entries: BTreeMap::new(), quantization: None }
    }

    pub fn insert(&mut self, file: &Path, name: String, tensor: StoredTensor) -> Result<(), ModelError> {
        match self.entries.insert(
            canonical_path(&name),
            Entry { file: file.to_owned(), name, tensor, blocks: None, order: Order::Kept },
        ) {
            Some(twin) => Err(twin.error("is stored twice; keep one copy".to_owned())),
            None => Ok(()),
        }
    }

    /// Adds a GGUF tensor that is stored as `name` under its `canonical` name.
    pub fn insert_as(
        &mut self,
        canonical: String,
        file: &Path,
        name: &str,
        tensor: StoredTensor,
        blocks: Option<Ggml>,
        order: Order,
    ) {
        self.entries
            .insert(canonical, Entry { file: file.to_owned(), name: name.to_owned(), tensor, blocks, order });
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.entries.get(name)?.tensor.shape)
    }

    /// The values in a row of a packed weight.
    pub fn unpacked_columns(&self, module: &str) -> Option<usize> {
        let groups = self.shape(&format!("{module}.scales")).filter(|shape| !shape.contains(&0))?.last()?;
        groups.checked_mul(self.quantization.as_ref()?.packing(module).ok()?.group())
    }

    /// A norm's weight or a projection's bias, widened.
    pub fn vector(&mut self, name: &str, length: usize) -> Result<Arc<[f32]>, ModelError> {
        self.floats(name, &[length])
    }

    /// A small tensor of any shape, widened and flattened.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Arc<[f32]>, ModelError> {
        let entry = self.take(name)?;
        let (precision, bytes) = entry.floats(shape)?;
        let values = precision.decode(&bytes);
        let Order::Rows(rows) = &entry.order else { return Ok(values.into()) };
        let length = values.len() / rows.len();
        Ok(rows.iter().flat_map(|row| &values[row * length..][..length]).copied().collect())
    }

    /// The inputs that the stored columns of a projection take, if they are not in their order.
    pub fn column_order(&self, module: &str) -> Option<Arc<[usize]>> {
        let Order::Columns(columns) = &self.entries.get(&format!("{module}.weight"))?.order else {
            return None;
        };
        Some(columns.clone())
    }

    /// Files a tensor under another name, if it is there and that name is free.
    pub fn rename(&mut self, name: &str, new: String) {
        if !self.has(&new)
            && let Some(entry) = self.entries.remove(name)
        {
            self.entries.insert(new, entry);
        }
    }

    /// A list of 64-bit integers, each turned into what it stands for by `read`, which is also given its index.
    pub fn integers<T>(
        &mut self,
        name: &str,
        length: usize,
        read: impl Fn(usize, i64) -> Option<T>,
    ) -> Result<Vec<T>, ModelError> {
        let entry = self.take(name)?;
        let bytes = entry.bytes_of_type(Dtype::I64, &[length])?;
        let read = |(index, &bytes)| {
            let out_of_range = || entry.error(format!("is out of range at index {index}; {MISMATCH}"));
            read(index, i64::from_le_bytes(bytes)).ok_or_else(out_of_range)
        };
        bytes.as_chunks().0.iter().enumerate().map(read).collect()
    }

    /// The weights of `count` projections that one module holds stacked, still mapped and packed.
    pub fn stack(
        &mut self,
        module: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Vec<Weight>, ModelError> {
        let prefix = format!("{module}.");
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| name.starts_with(&prefix)) {
            match entry.tensor.shape[..] {
                [stacked, each, last] if (stacked, each) == (count, rows) => {
                    entry.tensor.shape = vec![count * rows, last]
                }
                _ => {
                    let shape = &entry.tensor.shape;
                    return Err(entry.error(format!(
                        "has shape {shape:?}, not {count} matrices of {rows} rows; {MISMATCH}"
                    )));
                }
            }
        }
        Ok(self.matrix(module, count * rows, columns)?.blocks(rows))
    }

    /// Drops the tensors of a module that the model does not run.
    pub fn discard(&mut self, module: &str) {
        let prefix = format!("{module}.");
        self.entries.retain(|name, _| !name.starts_with(&prefix));
    }

    /// The weight of a projection or an embedding table, still mapped and packed.
    pub fn matrix(&mut self, module: &str, rows: usize, columns: usize) -> Result<Weight, ModelError> {
        let weight = self.take(&format!("{module}.weight"))?;
        let is_packed = matches!(weight.tensor.dtype, Dtype::U32 | Dtype::F8_E4M3)
            || ["scales", "weight_scale_inv"].iter().any(|scales| self.has(&format!("{module}.{scales}")));
        let encoding = match &self.quantization {
            _ if let Some(format) = weight.blocks => Encoding::Ggml(format, weight.bytes(&[rows, columns])?),
            Some(quantization) if is_packed => {
                self.packed(module, &weight, quantization.packing(module)?, [rows, columns])?
            }
            None if is_packed => {
                return Err(
                    weight.error(format!("is packed, but the config has no quantization; {MISMATCH}"))
                );
            }
            _ => {
                let (precision, values) = weight.floats(&[rows, columns])?;
                Encoding::Dense(precision, values)
            }
        };
        let stored = Weight::new(&weight.name, rows, columns, encoding)
            .map_err(|error| weight.error(format!("is unusable: {}", error.problem)))?;
        Ok(if let Order::Rows(rows) = &weight.order { reordered(&[stored], rows) } else { stored })
    }

    /// The codes in `weight`, with the tensors of `module` that scale them.
    fn packed(
        &mut self,
        module: &str,
        weight: &Entry,
        packing: Packing,
        [rows, columns]: [usize; 2],
    ) -> Result<Encoding, ModelError> {
        let mut take = |name: &str| self.take(&format!("{module}.{name}"));
        let groups = [rows, columns.div_ceil(packing.group())];
        let words = |bits: usize| weight.bytes_of_type(Dtype::U32, &[rows, columns * bits / 32]);
        Ok(match packing {
            Packing::Affine { bits, group } => {
                let (precision, scales) = take("scales")?.floats(&groups)?;
                let biases = take("biases")?.bytes_of_type(precision.dtype(), &groups)?;
                Encoding::Affine(Affine { bits, group, codes: words(bits)?, scales, biases, precision })
            }
            Packing::Microscaled(mode) => {
                let scales = take("scales")?.bytes_of_type(Dtype::U8, &groups)?;
                Encoding::Microscaled(Microscaled { mode, codes: words(mode.bits())?, scales })
            }
            Packing::Fp8([tile_rows, tile_columns]) => {
                // Despite its name, it multiplies the codes.
                let (precision, scales) =
                    take("weight_scale_inv")?.floats(&[rows.div_ceil(tile_rows), groups[1]])?;
                let codes = weight.bytes_of_type(Dtype::F8_E4M3, &[rows, columns])?;
                Encoding::Fp8(Fp8 { codes, tile_rows, tile_columns, rows_above: 0, scales, precision })
            }
        })
    }

    /// Refuses a tensor of `module` that no op took, as it stands for arithmetic that the graph lacks.
    pub fn refuse_leftovers(&self, module: &str) -> Result<(), ModelError> {
        let prefix = format!("{module}.");
        let mut leftovers =
            self.entries.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
        // Older checkpoints store RoPE's frequencies, which every engine computes again.
        match leftovers.find(|(name, _)| !name.ends_with(".rotary_emb.inv_freq")) {
            Some((_, entry)) => Err(entry.error(format!("has no place in this model; {MISMATCH}"))),
            None => Ok(()),
        }
    }

    /// Every tensor, with packed ones joined to their scales.
    pub fn into_stored(mut self) -> Result<Stored, ModelError> {
        let mut stored = Stored::default();
        let is_packed = |entry: &Entry| matches!(entry.tensor.dtype, Dtype::U32 | Dtype::F8_E4M3);
        let packed = self.entries.iter().filter(|(_, entry)| is_packed(entry));
        let modules = packed.filter_map(|(name, entry)| {
            Some((name.strip_suffix(".weight")?.to_owned(), entry.tensor.shape.clone()))
        });
        for (module, mut shape) in Vec::from_iter(modules) {
            let last = shape.pop().unwrap_or(1);
            let columns = self.unpacked_columns(&module).unwrap_or(last);
            for part in ["weight", "scales", "biases"] {
                if let Some(entry) = self.entries.get_mut(&format!("{module}.{part}")) {
                    entry.tensor.shape = as_matrix(&entry.tensor.shape).to_vec();
                }
            }
            let weight = self.matrix(&module, shape.iter().product(), columns)?;
            stored.weights.push(StoredWeight { weight, shape: [shape, vec![columns]].concat() });
        }
        for entry in self.entries.into_values() {
            let ([rows, columns], bytes) = (as_matrix(&entry.tensor.shape), entry.tensor.bytes.clone());
            let dense = entry.tensor.precision().map(|precision| Encoding::Dense(precision, bytes));
            match dense.and_then(|encoding| Weight::new(&entry.name, rows, columns, encoding).ok()) {
                Some(weight) => stored.weights.push(StoredWeight { weight, shape: entry.tensor.shape }),
                None => stored.others.push(entry.name),
            }
        }
        Ok(stored)
    }

    fn take(&mut self, name: &str) -> Result<Entry, ModelError> {
        let missing = || ModelError::MissingTensor { folder: self.folder.clone(), name: name.to_owned() };
        self.entries.remove(name).ok_or_else(missing)
    }
}

/// All axes but the last as one, and the last.
fn as_matrix(shape: &[usize]) -> [usize; 2] {
    shape.split_last().map_or([1, 1], |(&columns, outer)| [outer.iter().product(), columns])
}
