//! The named settings and tensors of a case's file, among them those of its ops.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use layerdiff_core::{
    Affine, Bnb4, Bytes, Encoding, Field, FieldSource, Fp8, IntegerLayout, Integers, Microscaled,
    NestedScales, Nvfp4, Op, Precision, Weight,
};
use layerdiff_model::{StoredTensor, TensorFile, dtype_of};
use layerdiff_trace::Dtype;
use ndarray::ArcArray2;

use crate::weight_format::{WeightFormat, guarded};

/// A file that has no fields yet.
pub(crate) fn no_fields() -> TensorFile {
    TensorFile { tensors: BTreeMap::new(), metadata: BTreeMap::new() }
}

/// Adds fields whose keys start with a prefix.
pub(crate) struct FieldWriter<'a> {
    pub file: &'a mut TensorFile,
    pub prefix: String,
}

impl FieldWriter<'_> {
    pub fn within(&mut self, part: &str) -> FieldWriter<'_> {
        FieldWriter { prefix: format!("{}{part}.", self.prefix), file: self.file }
    }

    pub fn set(&mut self, key: &str, value: impl Display) {
        self.file.metadata.insert(format!("{}{key}", self.prefix), value.to_string());
    }

    pub fn tensor(&mut self, key: &str, dtype: Dtype, shape: &[usize], bytes: impl Into<Bytes>) {
        let tensor = StoredTensor { dtype, shape: shape.to_vec(), bytes: bytes.into() };
        self.file.tensors.insert(format!("{}{key}", self.prefix), tensor);
    }

    pub fn activations(&mut self, key: &str, values: &ArcArray2<f32>) {
        let bytes = Precision::F32.encode(&Vec::from_iter(values.iter().copied()));
        self.tensor(key, Dtype::F32, values.shape(), bytes);
    }

    pub fn indices(&mut self, key: &str, values: impl IntoIterator<Item = usize>) {
        let bytes = Vec::from_iter(values.into_iter().flat_map(|value| (value as u32).to_le_bytes()));
        self.tensor(key, Dtype::U32, &[bytes.len() / 4], bytes);
    }

    pub fn op(&mut self, op: &Op) {
        for (key, field) in op.fields() {
            match field {
                Field::Unset => {}
                Field::Count(count) => self.set(key, count),
                Field::Number(number) => self.set(key, number),
                Field::Flag(flag) => self.set(key, flag),
                Field::Word(word) => self.set(key, word),
                Field::Text(text) => self.set(key, text),
                Field::Floats { shape, values } => {
                    self.tensor(key, Dtype::F32, &shape, Precision::F32.encode(&values));
                }
                Field::Derived(values) => {
                    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
                    self.tensor(key, Dtype::F64, &[values.len()], bytes);
                }
                Field::Indices(indices) => self.indices(key, indices.iter().copied()),
                Field::Matrix(weight) => self.matrix(key, &weight),
                Field::Matrices(all) => {
                    (0..).zip(all.iter()).for_each(|(at, each)| self.matrix(&format!("{key}.{at}"), each));
                }
            }
        }
    }

    /// The matrix stays packed.
    fn matrix(&mut self, key: &str, weight: &Weight) {
        let out = &mut self.within(key);
        let (rows, columns) = (weight.rows(), weight.columns());
        out.set("format", WeightFormat::of(weight));
        out.set("rows", rows);
        out.set("columns", columns);
        let part = |out: &mut FieldWriter, key, dtype: Dtype, rows: usize, bytes: &Bytes| {
            out.tensor(key, dtype, &[rows, bytes.len() / rows * 8 / dtype.bitsize()], bytes.clone());
        };
        match weight.trimmed().encoding() {
            Encoding::Dense(precision, values) => part(out, "values", dtype_of(*precision), rows, values),
            Encoding::Affine(affine) => {
                out.set("group", affine.group);
                part(out, "codes", Dtype::U32, rows, &affine.codes);
                part(out, "scales", dtype_of(affine.precision), rows, &affine.scales);
                part(out, "biases", dtype_of(affine.precision), rows, &affine.biases);
            }
            Encoding::Ggml(_, blocks) => part(out, "blocks", Dtype::U8, rows, blocks),
            Encoding::Microscaled(packed) => {
                part(out, "codes", Dtype::U8, rows, &packed.codes);
                part(out, "scales", Dtype::U8, rows, &packed.scales);
            }
            Encoding::Fp8(fp8) => {
                out.set("tile_rows", fp8.tile_rows);
                out.set("tile_columns", fp8.tile_columns);
                out.set("rows_above", fp8.rows_above);
                part(out, "codes", Dtype::U8, rows, &fp8.codes);
                let tiles_down = (fp8.rows_above + rows).div_ceil(fp8.tile_rows);
                part(out, "scales", dtype_of(fp8.precision), tiles_down, &fp8.scales);
            }
            Encoding::Integers(integers) => out.integers(integers),
            Encoding::Nvfp4(packed) => {
                out.set("global", packed.global);
                out.set("divides", packed.divides);
                part(out, "codes", Dtype::U8, rows, &packed.codes);
                part(out, "scales", Dtype::U8, rows, &packed.scales);
            }
            Encoding::Bnb4(packed) => out.bnb4(packed),
        }
    }

    fn integers(&mut self, integers: &Integers) {
        self.set("layout", integers.layout.name());
        self.set("bits", integers.bits);
        self.set("group", integers.group);
        let [codes, zero_points, scales] = integers.shapes();
        let dtype = if integers.layout == IntegerLayout::Signed { Dtype::I8 } else { Dtype::U32 };
        self.tensor("codes", dtype, &codes, integers.codes.clone());
        self.tensor("scales", dtype_of(integers.precision), &scales, integers.scales.clone());
        if let Some(stored) = &integers.zero_points {
            self.tensor("zero_points", dtype, &zero_points, stored.clone());
        }
        if let Some(indices) = &integers.group_indices {
            self.vector("group_indices", Dtype::U32, indices);
        }
    }

    fn bnb4(&mut self, packed: &Bnb4) {
        self.set("block", packed.block);
        self.set("skipped", packed.skipped);
        self.vector("levels", Dtype::F32, &packed.levels);
        self.vector("codes", Dtype::U8, &packed.codes);
        self.vector("scales", Dtype::F32, &packed.scales);
        let Some(nested) = &packed.nested else { return };
        self.set("nested_block", nested.block);
        self.set("nested_skipped", nested.skipped);
        self.set("nested_offset", nested.offset);
        self.vector("nested_levels", Dtype::F32, &nested.levels);
        self.vector("nested_codes", Dtype::U8, &nested.codes);
    }

    fn vector(&mut self, key: &str, dtype: Dtype, bytes: &Bytes) {
        self.tensor(key, dtype, &[bytes.len() * 8 / dtype.bitsize()], bytes.clone());
    }
}

/// Reads fields whose keys start with a prefix. An error says in words what is wrong with the file.
pub(crate) struct FieldReader<'a> {
    pub file: &'a TensorFile,
    pub prefix: String,
}

impl<'a> FieldReader<'a> {
    pub fn within(&self, part: &str) -> Self {
        Self { file: self.file, prefix: format!("{}{part}.", self.prefix) }
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Result<T, String> {
        <dyn FieldSource>::get(self, key)
    }

    /// Values with commas between them. An absent list is empty.
    pub fn list<T: FromStr>(&self, key: &str) -> Result<Vec<T>, String> {
        let text = self.text(key).unwrap_or_default();
        text.split_terminator(',').map(|each| each.parse().map_err(|_| self.invalid(key))).collect()
    }

    pub fn tensor(&self, key: &str) -> Result<&'a StoredTensor, String> {
        self.file.tensors.get(&format!("{}{key}", self.prefix)).ok_or_else(|| self.invalid(key))
    }

    /// One part of a packed matrix.
    fn part(&self, key: &str) -> Result<Bytes, String> {
        self.tensor(key).map(|tensor| guarded(&tensor.bytes))
    }

    fn integers(&self) -> Result<Integers, String> {
        let name: String = self.get("layout")?;
        let layout = IntegerLayout::ALL.into_iter().find(|layout| layout.name() == name);
        let (layout, shape) =
            (layout.ok_or_else(|| self.invalid("layout"))?, [self.get("rows")?, self.get("columns")?]);
        Ok(Integers {
            codes: self.part("codes")?,
            zero_points: self.part("zero_points").ok(),
            scales: self.part("scales")?,
            precision: self.precision_of("scales")?,
            group_indices: self.part("group_indices").ok(),
            ..Integers::empty(layout, self.get("bits")?, self.get("group")?, shape)
        })
    }

    fn bnb4(&self) -> Result<Bnb4, String> {
        let nested = |_| -> Result<_, String> {
            Ok(NestedScales {
                levels: self.part("nested_levels")?,
                block: self.get("nested_block")?,
                skipped: self.get("nested_skipped")?,
                codes: self.part("nested_codes")?,
                offset: self.get("nested_offset")?,
            })
        };
        Ok(Bnb4 {
            levels: self.part("levels")?,
            block: self.get("block")?,
            skipped: self.get("skipped")?,
            codes: self.part("codes")?,
            scales: self.part("scales")?,
            nested: self.text("nested_block").map(nested).transpose()?.map(Box::new),
        })
    }

    fn precision_of(&self, key: &str) -> Result<Precision, String> {
        self.tensor(key)?.precision().ok_or_else(|| self.invalid(key))
    }

    pub fn activations(&self, key: &str) -> Result<ArcArray2<f32>, String> {
        let &[rows @ (1..), columns @ (1..)] = &self.tensor(key)?.shape[..] else {
            return Err(self.invalid(key));
        };
        ArcArray2::from_shape_vec((rows, columns), self.floats(key)?.to_vec()).map_err(|_| self.invalid(key))
    }
}

impl FieldSource for FieldReader<'_> {
    fn text(&self, key: &str) -> Option<String> {
        self.file.metadata.get(&format!("{}{key}", self.prefix)).cloned()
    }

    fn shape(&self, key: &str) -> Option<Vec<usize>> {
        Some(self.tensor(key).ok()?.shape.clone())
    }

    fn floats(&self, key: &str) -> Result<Arc<[f32]>, String> {
        Ok(self.precision_of(key)?.decode(&self.tensor(key)?.bytes).into())
    }

    fn indices(&self, key: &str) -> Result<Arc<[usize]>, String> {
        let tensor = Some(self.tensor(key)?).filter(|tensor| tensor.dtype == Dtype::U32);
        let words = tensor.ok_or_else(|| self.invalid(key))?.bytes.as_chunks().0;
        Ok(words.iter().map(|&word| u32::from_le_bytes(word) as usize).collect())
    }

    fn matrix(&self, key: &str) -> Result<Weight, String> {
        let from = self.within(key);
        let part = |key| from.part(key);
        let encoding = match from.get("format")? {
            WeightFormat::Dense(precision) => Encoding::Dense(precision, part("values")?),
            WeightFormat::Affine { bits } => Encoding::Affine(Affine {
                bits,
                group: from.get("group")?,
                codes: part("codes")?,
                scales: part("scales")?,
                biases: part("biases")?,
                precision: from.precision_of("scales")?,
            }),
            WeightFormat::Ggml(format) => Encoding::Ggml(format, part("blocks")?),
            WeightFormat::Mlx(mode) => {
                Encoding::Microscaled(Microscaled { mode, codes: part("codes")?, scales: part("scales")? })
            }
            WeightFormat::Fp8 => Encoding::Fp8(Fp8 {
                codes: part("codes")?,
                tile_rows: from.get("tile_rows")?,
                tile_columns: from.get("tile_columns")?,
                rows_above: from.get("rows_above")?,
                scales: part("scales")?,
                precision: from.precision_of("scales")?,
            }),
            WeightFormat::Gptq { .. }
            | WeightFormat::Awq
            | WeightFormat::Packed { .. }
            | WeightFormat::Int8 => Encoding::Integers(from.integers()?),
            WeightFormat::GlobalNvfp4 => Encoding::Nvfp4(Nvfp4 {
                codes: part("codes")?,
                scales: part("scales")?,
                global: from.get("global")?,
                divides: from.get("divides")?,
            }),
            WeightFormat::Bnb4 => Encoding::Bnb4(from.bnb4()?),
        };
        let name = from.prefix.trim_end_matches('.');
        Weight::new(name, from.get("rows")?, from.get("columns")?, encoding)
            .map_err(|error| error.to_string())
    }

    fn invalid(&self, key: &str) -> String {
        format!("its {}{key} is missing or invalid", self.prefix)
    }
}
