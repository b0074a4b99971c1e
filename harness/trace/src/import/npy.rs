//! NumPy's `.npy` and `.npz`.

use std::io::{Cursor, Read};

use layerdiff_core::Bytes;
use layerdiff_model::{StoredTensor, TensorFile};
use safetensors::Dtype;
use zip::ZipArchive;
use zip::result::ZipError;

use crate::TraceProblem;
use crate::tensor::{Values, checked_count};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
pub(super) const ARCHIVE_MAGIC: &[u8] = b"PK\x03\x04";

/// Activations pack to a quarter of their size at best. Masks and empty caches pack far better, but are small.
const MAX_PACKING: u64 = 32;
const FREE_BYTES: u64 = 256 << 20;
/// NumPy's own limit.
const MAX_AXES: usize = 64;

/// NumPy has no bfloat16, so MLX and ml_dtypes save it as two opaque bytes.
const TYPES: [(&str, Dtype); 14] = [
    ("<f8", Dtype::F64),
    ("<f4", Dtype::F32),
    ("<f2", Dtype::F16),
    ("<V2", Dtype::BF16),
    ("|V2", Dtype::BF16),
    ("<i8", Dtype::I64),
    ("<u8", Dtype::U64),
    ("<i4", Dtype::I32),
    ("<u4", Dtype::U32),
    ("<i2", Dtype::I16),
    ("<u2", Dtype::U16),
    ("|i1", Dtype::I8),
    ("|u1", Dtype::U8),
    ("|b1", Dtype::BOOL),
];
/// Text and complex numbers, as of a prompt or a table for RoPE that was saved along.
const OTHER_KINDS: [&str; 3] = ["<U", "|S", "<c"];

/// The fields of an array's header, and where its data start.
struct NpyHeader {
    descr: String,
    is_column_major: bool,
    shape: Vec<usize>,
    data: usize,
}

fn header(bytes: &[u8]) -> Option<NpyHeader> {
    let (length, rest) = match bytes.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let (text, data) = rest.split_at_checked(length as usize)?;
    let text = String::from_utf8_lossy(text);
    let field = |name: &str| Some(text.split_once(&format!("'{name}':"))?.1.trim_start());
    let lengths = field("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    let shape = lengths.filter(|length| !length.is_empty()).map(str::parse).collect::<Result<_, _>>().ok()?;
    let descr = field("descr")?.split('\'').nth(1)?.to_owned();
    let is_column_major = field("fortran_order")?.starts_with("True");
    Some(NpyHeader { descr, is_column_major, shape, data: bytes.len() - data.len() })
}

/// An array that cannot hold activations comes out empty, so that it is left out and the others are used.
pub(super) fn array(name: &str, bytes: Bytes) -> Result<StoredTensor, TraceProblem> {
    let damaged = || TraceProblem::NpyHeader(name.to_owned());
    let NpyHeader { descr, is_column_major, shape, data } = header(&bytes).ok_or_else(damaged)?;
    if descr == "|O" {
        return Err(TraceProblem::Pickled(name.to_owned()));
    }
    if shape.contains(&0) || OTHER_KINDS.iter().any(|kind| descr.starts_with(kind)) {
        return Ok(StoredTensor { dtype: Dtype::U8, shape: vec![0], bytes: Bytes::new() });
    }
    let Some(&(_, dtype)) = TYPES.iter().find(|known| known.0 == descr) else {
        return Err(TraceProblem::NpyType { name: name.to_owned(), descr });
    };
    let count = checked_count(&shape).filter(|_| shape.len() <= MAX_AXES).ok_or_else(damaged)?;
    let (expected, found) = (count * (dtype.bitsize() / 8), bytes.len() - data);
    if expected != found {
        return Err(TraceProblem::Size { what: format!("{name:?} of shape {shape:?}"), expected, found });
    }
    let tensor = StoredTensor { dtype, shape, bytes: bytes.slice(data..) };
    Ok(is_column_major.then(|| row_major(&tensor)).flatten().unwrap_or(tensor))
}

fn row_major(tensor: &StoredTensor) -> Option<StoredTensor> {
    let shape = &tensor.shape;
    let bring_out =
        |values: Values, axis: usize| values.swapped(shape[axis + 1..].iter().product(), shape[axis], 1);
    (0..shape.len()).fold(Values::of(tensor)?, bring_out).stored(shape)
}

pub(super) fn archive(bytes: Bytes) -> Result<TensorFile, TraceProblem> {
    let mut room = (bytes.len() as u64).saturating_mul(MAX_PACKING).saturating_add(FREE_BYTES);
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let mut file = TensorFile { tensors: Default::default(), metadata: Default::default() };
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some(name) = name.strip_suffix(".npy") else { continue };
        let (size, mut bytes) = (entry.size(), Vec::new());
        room = room.checked_sub(size).ok_or(TraceProblem::Overpacked)?;
        entry.take(size).read_to_end(&mut bytes).map_err(ZipError::Io)?;
        file.tensors.insert(name.to_owned(), array(name, bytes.into())?);
    }
    Ok(file)
}
