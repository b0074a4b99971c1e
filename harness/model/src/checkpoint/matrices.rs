//! A module's weight, joined to the tensors that scale it.

use layerdiff_core::{Affine, Encoding, Fp8, Microscaled, Weight};
use safetensors::Dtype;

use super::library::{Library, ModuleTensors};
use super::quantization::{Packing, WHOLE_MATRIX};
use super::{Checkpoint, CheckpointEntry, StoredOrder};
use crate::{Result, StoredTensor, dtype_of};

/// A matrix whose row `i` is row `order[i]` of `parts`, laid one below the other. It stays mapped.
pub fn reordered(parts: &[Weight], order: &[usize]) -> Weight {
    Weight::reordered(parts, order).expect("the order was made for the shapes of the parts")
}

impl Checkpoint {
    /// The values in a row of a packed weight, for a caller that has no graph to say so.
    ///
    /// It is `None` if the config does not fit the shapes and these leave a choice: 8 bits in groups of 64 look like
    /// 4 bits in groups of 128.
    pub fn unpacked_columns(&self, module: &str) -> Option<usize> {
        let (quantization, [weight, scales]) = (self.quantization.as_ref()?, self.codes_and_scales(module)?);
        let (declared, fitting) = (quantization.packing(module).ok()??, Packing::fitting(weight, scales));
        if !quantization.leaves_open(module) || fitting.iter().any(|&(packing, _)| packing == declared) {
            return scales.shape.last()?.checked_mul(declared.group());
        }
        if let [(_, columns)] = fitting[..] { Some(columns) } else { None }
    }

    /// The two tensors of a weight that MLX has packed, if both have axes and values.
    fn codes_and_scales(&self, module: &str) -> Option<[&StoredTensor; 2]> {
        let has_values = |tensor: &&StoredTensor| !tensor.shape.is_empty() && !tensor.shape.contains(&0);
        let tensor = |name| Some(&self.entries.get(&format!("{module}.{name}"))?.tensor).filter(has_values);
        Some([tensor("weight")?, tensor("scales")?])
    }

    /// Takes the tensors of `module`, if a library has quantized it.
    pub(super) fn quantized(&mut self, module: &str) -> Result<Option<(Library, ModuleTensors)>> {
        let Some(library) =
            self.library().filter(|library| self.has(&format!("{module}{}", library.marker())))
        else {
            return Ok(None);
        };
        let codes = self.take(&format!("{module}.weight"))?;
        Ok(Some((library, ModuleTensors::extract(module, codes, &mut self.entries))))
    }

    /// The weights of `count` projections that one module holds stacked, still mapped and packed.
    pub fn stack(&mut self, module: &str, count: usize, rows: usize, columns: usize) -> Result<Vec<Weight>> {
        if let Some((library, tensors)) = self.quantized(module)? {
            return tensors
                .split(count)?
                .into_iter()
                .map(|each| library.matrix(each, [rows, columns]))
                .collect();
        }
        let prefix = format!("{module}.");
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| name.starts_with(&prefix)) {
            let shape = &entry.tensor.shape;
            let Some(&[last]) = shape.strip_prefix(&[count, rows]) else {
                return Err(
                    entry.mismatch(format!("has shape {shape:?}, not {count} matrices of {rows} rows"))
                );
            };
            entry.tensor.shape = vec![count * rows, last];
        }
        Ok(self.matrix(module, count * rows, columns)?.row_chunks(rows))
    }

    /// The weight of a projection or an embedding table, still mapped and packed.
    pub fn matrix(&mut self, module: &str, rows: usize, columns: usize) -> Result<Weight> {
        if let Some((library, tensors)) = self.quantized(module)? {
            return library.matrix(tensors, [rows, columns]);
        }
        let fitting = self.codes_and_scales(module).map(|[weight, scales]| Packing::fitting(weight, scales));
        let weight = self.take(&format!("{module}.weight"))?;
        let is_packed = weight.is_packed()
            || ["scales", "weight_scale_inv"].iter().any(|scales| self.has(&format!("{module}.{scales}")));
        let encoding = match &self.quantization {
            _ if let Some(format) = weight.blocks() => {
                Encoding::Ggml(format, weight.bytes(&[rows, columns])?)
            }
            Some(quantization) if is_packed => {
                let unscaled =
                    || weight.mismatch("is packed, but lacks the tensors that its quant_method calls for");
                let declared = quantization.packing(module)?.ok_or_else(unscaled)?;
                let fitting = fitting.filter(|_| quantization.leaves_open(module)).unwrap_or_default();
                let packing =
                    fitting.iter().find_map(|&(packing, width)| (width == columns).then_some(packing));
                self.packed(module, &weight, packing.unwrap_or(declared), [rows, columns])?
            }
            None if is_packed => return Err(weight.mismatch("is packed, but the config has no quantization")),
            _ => {
                let (precision, values) = weight.floats(&[rows, columns])?;
                Encoding::Dense(precision, values)
            }
        };
        let stored = Weight::new(&weight.name, rows, columns, encoding)
            .map_err(|error| weight.error(format!("is unusable: {}", error.problem)))?;
        Ok(if let StoredOrder::Rows(rows) = &weight.order { reordered(&[stored], rows) } else { stored })
    }

    /// The codes in `weight`, with the tensors of `module` that scale them.
    fn packed(
        &mut self,
        module: &str,
        weight: &CheckpointEntry,
        packing: Packing,
        [rows, columns]: [usize; 2],
    ) -> Result<Encoding> {
        let mut take = |name: &str| self.take(&format!("{module}.{name}"));
        let groups = [rows, columns.div_ceil(packing.group())];
        let words = |bits: usize| weight.bytes_of_type(Dtype::U32, &[rows, columns * bits / 32]);
        Ok(match packing {
            Packing::Affine { bits, group } => {
                let (precision, scales) = take("scales")?.floats(&groups)?;
                let biases = take("biases")?.bytes_of_type(dtype_of(precision), &groups)?;
                Encoding::Affine(Affine { bits, group, codes: words(bits)?, scales, biases, precision })
            }
            Packing::Microscaled(mode) => {
                let scales = take("scales")?.bytes_of_type(Dtype::U8, &groups)?;
                Encoding::Microscaled(Microscaled { mode, codes: words(mode.bits())?, scales })
            }
            Packing::Fp8(tile) => {
                let [tile_rows, tile_columns] = if tile == WHOLE_MATRIX { [rows, columns] } else { tile };
                // Despite its name, it multiplies the codes. A lone scale may have no axes.
                let scales = take("weight_scale_inv")?;
                let axes = if tile == WHOLE_MATRIX { scales.tensor.shape.len().min(2) } else { 2 };
                let (precision, scales) = scales.floats(&[rows.div_ceil(tile[0]), groups[1]][..axes])?;
                // This says how an engine may round the projection's input, which is no part of the model.
                self.entries.remove(&format!("{module}.activation_scale"));
                let codes = weight.bytes_of_type(Dtype::F8_E4M3, &[rows, columns])?;
                Encoding::Fp8(Fp8 { codes, tile_rows, tile_columns, rows_above: 0, scales, precision })
            }
        })
    }
}
