//! compressed-tensors and ModelOpt, whose modules have a `weight_scale`.
//!
//! The types of the codes and the scales tell the format. The config only settles what the shapes leave open.

use layerdiff_core::{
    Bytes, Encoding, FloatMode, Fp8, IntegerLayout, Integers, Microscaled, Nvfp4, Precision,
};
use safetensors::Dtype;
use serde_json::Value;

use super::ModuleTensors;
use super::gptq::group_indices;
use super::module::widened;
use crate::Result;
use crate::checkpoint::CheckpointEntry;
use crate::config::Config;

const FORMATS: [&str; 9] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];
const ALGORITHMS: [&str; 7] = [
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MIXED_PRECISION",
];

/// What the config declares for any of its groups of modules.
#[derive(Clone, Default)]
pub struct Scaled {
    /// The widths of integer codes.
    bits: Vec<usize>,
    /// The rows and columns that share a scale, where that is neither a row nor the whole matrix.
    tiles: Vec<[usize; 2]>,
}

impl Scaled {
    pub fn compressed_tensors(settings: &Config) -> Result<Self> {
        let refuse_other_format = |settings: &Config, known: &[&str]| match settings.text("format")? {
            Some(format) if !known.contains(&format) => {
                Err(settings.unsupported("format", &known.join(", ")))
            }
            _ => Ok(()),
        };
        refuse_other_format(settings, &FORMATS)?;
        settings
            .object("sparsity_config")?
            .iter()
            .try_for_each(|sparse| refuse_other_format(sparse, &["dense"]))?;
        // A transform of weights has been folded into them. Any other rotates activations while the model runs.
        let transforms =
            settings.object("transform_config")?.map(|all| all.objects_in("config_groups")).transpose()?;
        let is_folded =
            |place: &Value| place["location"].as_str().is_some_and(|at| at.starts_with("weight_"));
        for scheme in transforms.unwrap_or_default() {
            if !scheme
                .value("apply")
                .and_then(Value::as_array)
                .is_none_or(|places| places.iter().all(is_folded))
            {
                return Err(scheme.unsupported("apply", "transforms that are folded into the weights"));
            }
        }
        let mut scaled = Self::default();
        for group in settings.objects_in("config_groups")? {
            refuse_other_format(&group, &FORMATS)?;
            group.object("weights")?.iter().try_for_each(|weights| scaled.add(weights))?;
        }
        Ok(scaled)
    }

    /// Takes in the settings of the weights of one group of modules.
    fn add(&mut self, weights: &Config) -> Result<()> {
        let (kind, bits) = (weights.text("type")?.unwrap_or("int"), weights.size("num_bits")?.unwrap_or(8));
        let supported = match kind {
            "int" => IntegerLayout::Packed.bits(),
            "float" => &[4, 8],
            _ => return Err(weights.unsupported("type", "int or float")),
        };
        if !supported.contains(&bits) {
            return Err(weights.unsupported("num_bits", &format!("one of {supported:?}")));
        }
        self.bits.extend((kind == "int").then_some(bits));
        let side = |side: &Value| {
            u32::try_from(side.as_u64()?).ok().filter(|&side| side > 0).map(|side| side as usize)
        };
        self.tiles.extend(weights.value("group_size").and_then(side).map(|group| [1, group]));
        let block = weights.typed("block_structure", "two positive whole numbers", |block| {
            <[usize; 2]>::try_from(block.as_array()?.iter().map(side).collect::<Option<Vec<_>>>()?).ok()
        })?;
        self.tiles.extend(block);
        Ok(())
    }

    pub fn modelopt(settings: &Config) -> Result<Self> {
        for scheme in settings.objects_in("quantized_layers")?.iter().chain([settings]) {
            if !ALGORITHMS.contains(&scheme.required("quant_algo", Config::text)?) {
                return Err(scheme.unsupported("quant_algo", &ALGORITHMS.join(", ")));
            }
        }
        Ok(Self { bits: Vec::new(), tiles: vec![[128, 128]] })
    }

    pub fn encoding(
        &self,
        module: &mut ModuleTensors,
        shape @ [rows, columns]: [usize; 2],
    ) -> Result<Encoding> {
        let scales = module.take("weight_scale")?;
        if let Some(stated) = module.optional("weight_shape")
            && whole_numbers(&stated).as_deref() != Some(&shape)
        {
            return Err(stated.mismatch(format!("is not {shape:?}")));
        }
        // A symmetric scheme may have stored its zeros. Packed zero points count from the lowest code.
        let zero_points = module.optional("weight_zero_point");
        let zero_points =
            zero_points.filter(|entry| entry.tensor.dtype == Dtype::I32 || !entry.is_all_zeros());
        let microscaled = |mode: FloatMode, codes: &CheckpointEntry| {
            let scales = scales.bytes(&[rows, columns / mode.group()])?;
            Ok(Encoding::Microscaled(Microscaled {
                mode,
                codes: codes.bytes(&[rows, columns * mode.bits() / 8])?,
                scales,
            }))
        };
        match (module.codes.tensor.dtype, scales.tensor.dtype, zero_points) {
            (Dtype::I32 | Dtype::I8, _, zero_points) => self.integers(module, &scales, zero_points, shape),
            (_, _, Some(entry)) => Err(entry.error("is not supported for float codes; quantize symmetrically")),
            (Dtype::U8, Dtype::F8_E4M3, _) => nvfp4(module, &scales, shape),
            (Dtype::U8, Dtype::U8, _) => microscaled(FloatMode::Mxfp4, &module.codes),
            (Dtype::F8_E4M3, Dtype::U8, _) => microscaled(FloatMode::Mxfp8, &module.codes),
            (Dtype::F8_E4M3, ..) => {
                let (([tile_rows, tile_columns], precision), codes) = (self.tile(&scales, shape)?, module.codes.bytes(&shape)?);
                let scales = scales.tensor.bytes;
                Ok(Encoding::Fp8(Fp8 { codes, tile_rows, tile_columns, rows_above: 0, scales, precision }))
            }
            (codes, scales, _) => Err(module.codes.error(format!(
                "has type {codes} and scales of {scales}, which is not supported; save the model compressed, in \
                 integers, E4M3, NVFP4 or an MX format"
            ))),
        }
    }

    fn integers(
        &self,
        module: &mut ModuleTensors,
        scales: &CheckpointEntry,
        zero_points: Option<CheckpointEntry>,
        shape @ [rows, columns]: [usize; 2],
    ) -> Result<Encoding> {
        let (([tile_rows, group], precision), codes) = (self.tile(scales, shape)?, module.codes.clone());
        let (layout, bits) = if codes.tensor.dtype == Dtype::I8 {
            (IntegerLayout::Signed, self.bits.iter().min())
        } else {
            let fits = |bits: &&usize| codes.tensor.shape.last() == Some(&(columns * **bits).div_ceil(32));
            (IntegerLayout::Packed, self.bits.iter().find(fits).or(self.bits.first()))
        };
        let bits = *bits.ok_or_else(|| codes.mismatch("holds integers, but the config declares none"))?;
        let empty = Integers { precision, ..Integers::empty(layout, bits, group, shape) };
        // Rows that share their scales and zero points get a copy each, which is small.
        let by_row = |entry: &CheckpointEntry| -> Bytes {
            let (bytes, band) = (&entry.tensor.bytes, entry.tensor.bytes.len() / rows.div_ceil(tile_rows));
            let of_row = |row: usize| &bytes[row / tile_rows * band..][..band];
            if tile_rows == 1 { bytes.clone() } else { (0..rows).flat_map(of_row).copied().collect() }
        };
        let zero_points = match zero_points {
            None => None,
            Some(entry) if layout == IntegerLayout::Packed && entry.tensor.dtype == Dtype::I32 => {
                Some(entry.bytes(&empty.shapes()[1])?)
            }
            Some(entry) => {
                entry.bytes_of_type(Dtype::I8, &scales.tensor.shape)?;
                Some(if layout == IntegerLayout::Signed {
                    by_row(&entry)
                } else {
                    packed(&by_row(&entry), &empty)
                })
            }
        };
        let (codes, group_indices) =
            (codes.bytes(&empty.shapes()[0])?, group_indices(module.optional("weight_g_idx"), &empty)?);
        Ok(Encoding::Integers(Integers {
            codes,
            zero_points,
            scales: by_row(scales),
            group_indices,
            ..empty
        }))
    }

    /// The rows and columns that each of `scales` covers, and their type.
    fn tile(&self, scales: &CheckpointEntry, [rows, columns]: [usize; 2]) -> Result<([usize; 2], Precision)> {
        let (precision, _) = scales.floats(&scales.tensor.shape)?;
        let counts = match scales.tensor.shape[..] {
            [] => [1, 1],
            [down] => [down, 1],
            [down, across] | [down, 1, across, 1] => [down, across],
            _ => [0, 0],
        };
        let tiles = self.tiles.iter().copied().chain([[1, columns], [rows, columns]]);
        let tiles = tiles.map(|[height, width]| [height.min(rows), width.min(columns)]);
        let mut fitting =
            tiles.filter(|&[height, width]| [rows.div_ceil(height), columns.div_ceil(width)] == counts);
        let tile = fitting.next().filter(|&first| fitting.all(|other| other == first)).ok_or_else(|| {
            let shape = &scales.tensor.shape;
            scales.mismatch(format!(
                "has shape {shape:?}, which fits no single scheme for {rows} by {columns} values"
            ))
        })?;
        Ok((tile, precision))
    }
}

/// Packs the signed `zero_points` of each row and group, which some releases and schemes leave in bytes.
fn packed(zero_points: &[u8], integers: &Integers) -> Bytes {
    // A matrix with one column for each group has zero points of the same shape.
    let groups = integers.groups();
    let narrow = Integers { columns: groups, group: 1, zero_points: Some(Bytes::new()), ..integers.clone() };
    let zero_point =
        |row, group| i32::from(u8::cast_signed(zero_points[row * groups + group])) + narrow.midpoint();
    narrow.packing(integers.stored_rows, |_, _| 0, zero_point, |_, _| 0.0).zero_points.unwrap_or_default()
}

fn nvfp4(
    module: &mut ModuleTensors,
    scales: &CheckpointEntry,
    [rows, columns]: [usize; 2],
) -> Result<Encoding> {
    let divisor = module.optional("weight_global_scale");
    let divides = divisor.is_some();
    let global = divisor.or_else(|| module.optional("weight_scale_2"));
    let global = global.ok_or_else(|| module.missing("weight_global_scale or weight_scale_2"))?;
    let (precision, global) = global.floats(&[1][..global.tensor.shape.len().min(1)])?;
    let (codes, scales) = (module.codes.bytes(&[rows, columns / 2])?, scales.bytes(&[rows, columns / 16])?);
    Ok(Encoding::Nvfp4(Nvfp4 { codes, scales, global: precision.decode(&global)[0], divides }))
}

pub fn shape(module: &ModuleTensors) -> Option<Vec<usize>> {
    match module.codes.tensor.dtype {
        Dtype::I32 => whole_numbers(module.get("weight_shape")?),
        dtype => widened(&module.codes.tensor.shape, if dtype == Dtype::U8 { 2 } else { 1 }),
    }
}

fn whole_numbers(entry: &CheckpointEntry) -> Option<Vec<usize>> {
    let bytes = &entry.tensor.bytes;
    match entry.tensor.dtype {
        Dtype::I64 => {
            bytes.as_chunks().0.iter().map(|&number| i64::from_le_bytes(number).try_into().ok()).collect()
        }
        Dtype::I32 => {
            bytes.as_chunks().0.iter().map(|&number| i32::from_le_bytes(number).try_into().ok()).collect()
        }
        _ => None,
    }
}
