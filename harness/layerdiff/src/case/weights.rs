//! A weight matrix in a case's file, still packed.

use layerdiff_core::{Affine, Bytes, Encoding, Fp8, Microscaled, Weight};
use layerdiff_trace::Dtype;

use super::fields::{Problem, Reader, Writer};
use crate::WeightFormat;

/// A copy of `bytes` that is followed in memory by NaN, for a kernel that reads its weights in place.
pub(crate) fn guarded(bytes: &[u8]) -> Bytes {
    Bytes::from([bytes, &[0xFF; 64]].concat()).slice(..bytes.len())
}

pub(super) fn write(out: &mut Writer, weight: &Weight) {
    let (rows, columns) = (weight.rows(), weight.columns());
    out.set("format", WeightFormat::of(weight));
    out.set("rows", rows);
    out.set("columns", columns);
    let part = |out: &mut Writer, key, dtype: Dtype, rows: usize, bytes: &Bytes| {
        out.tensor(key, dtype, &[rows, bytes.len() / rows * 8 / dtype.bitsize()], bytes.clone());
    };
    match weight.clone().encoding() {
        Encoding::Dense(precision, values) => part(out, "values", precision.dtype(), rows, values),
        Encoding::Affine(affine) => {
            out.set("group", affine.group);
            part(out, "codes", Dtype::U32, rows, &affine.codes);
            part(out, "scales", affine.precision.dtype(), rows, &affine.scales);
            part(out, "biases", affine.precision.dtype(), rows, &affine.biases);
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
            part(
                out,
                "scales",
                fp8.precision.dtype(),
                (fp8.rows_above + rows).div_ceil(fp8.tile_rows),
                &fp8.scales,
            );
        }
    }
}

pub(super) fn read(from: &Reader) -> Result<Weight, Problem> {
    let part = |key| from.tensor(key).map(|tensor| guarded(&tensor.bytes));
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
    };
    let name = from.prefix.trim_end_matches('.');
    Weight::new(name, from.get("rows")?, from.get("columns")?, encoding).map_err(|error| error.to_string())
}
