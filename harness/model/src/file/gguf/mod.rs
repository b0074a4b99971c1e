//! The GGUF container: typed metadata and mapped tensors. What they mean is the caller's business.

mod error;
mod value;

use std::collections::BTreeMap;
use std::path::Path;

use layerdiff_core::{Bytes, Ggml, GgmlType};
use serde_json::Value;

pub use self::error::GgufError;
use self::error::{GgufProblem, MAX_ENTRIES};
use self::value::Cursor;
use super::mapping::map_file;

/// The first bytes of every GGUF file.
pub const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_AXES: u32 = 4;

/// One tensor of a [`GgufFile`]. It keeps the mapping alive.
#[derive(Clone, Debug)]
pub struct GgufTensor {
    /// The type of its blocks.
    pub kind: GgmlType,
    /// Outermost dimension first, which is ggml's `ne` reversed.
    pub shape: Vec<usize>,
    /// Exactly its blocks, row after row.
    pub bytes: Bytes,
}

/// The metadata and tensors of a GGUF file. Values are read only when they are used.
#[derive(Debug)]
pub struct GgufFile {
    /// By key.
    pub metadata: BTreeMap<String, Value>,
    /// By name.
    pub tensors: BTreeMap<String, GgufTensor>,
}

impl GgufFile {
    /// Maps the file and checks its header against its length.
    pub fn open(path: &Path) -> Result<Self, GgufError> {
        let open = || Self::parse(&map_file(path)?);
        open().map_err(|problem| GgufError { path: path.to_owned(), problem })
    }

    fn parse(bytes: &Bytes) -> Result<Self, GgufProblem> {
        let mut header = Cursor::new(bytes.strip_prefix(MAGIC).ok_or(GgufProblem::Magic)?);
        let version = header.u32()?;
        if !matches!(version, 2 | 3) {
            return Err(GgufProblem::Version(version));
        }
        let (tensor_count, key_count) = (header.count()?, header.count()?);
        if tensor_count.max(key_count) > MAX_ENTRIES {
            return Err(GgufProblem::TooManyEntries);
        }
        let mut metadata = BTreeMap::new();
        for _ in 0..key_count {
            let (key, kind) = (header.name()?, header.u32()?);
            let value = header.value(&key, kind, 0)?;
            insert_once(&mut metadata, key, value)?;
        }
        let mut infos = BTreeMap::new();
        for _ in 0..tensor_count {
            let name = header.name()?;
            let info = TensorInfo::read(&name, &mut header)?;
            insert_once(&mut infos, name, info)?;
        }

        refuse_forked_blocks(&infos)?;

        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two()).ok_or(GgufProblem::Alignment)?;
        let data = ((bytes.len() - header.rest.len()) as u64).next_multiple_of(alignment);
        let tensors = infos.into_iter().map(|(name, TensorInfo { kind, shape, offset, length })| {
            let start = data.checked_add(offset).and_then(|start| usize::try_from(start).ok());
            let range = start.and_then(|start| Some(start..start.checked_add(length)?));
            match range.filter(|range| range.end <= bytes.len()) {
                Some(range) => Ok((name, GgufTensor { kind, shape, bytes: bytes.slice(range) })),
                None => Err(GgufProblem::DataCutShort(name)),
            }
        });
        Ok(Self { metadata, tensors: tensors.collect::<Result<_, _>>()? })
    }
}

fn insert_once<T>(map: &mut BTreeMap<String, T>, key: String, value: T) -> Result<(), GgufProblem> {
    map.insert(key.clone(), value).map_or(Ok(()), |_| Err(GgufProblem::Duplicate(key)))
}

/// PrismML's fork of llama.cpp gives Q2_0's id to larger blocks. Read as ggml's, such a tensor runs into the next.
fn refuse_forked_blocks(infos: &BTreeMap<String, TensorInfo>) -> Result<(), GgufProblem> {
    let mut placed = Vec::from_iter(infos);
    placed.sort_by_key(|(_, info)| (info.offset, info.length));
    for ((name, info), (_, next)) in placed.iter().zip(placed.iter().skip(1)) {
        if info.kind == Ggml::Q2_0.kind() && next.offset - info.offset < info.length as u64 {
            return Err(GgufProblem::ForkedBlocks((*name).clone()));
        }
    }
    Ok(())
}

struct TensorInfo {
    kind: GgmlType,
    shape: Vec<usize>,
    offset: u64,
    length: usize,
}

impl TensorInfo {
    fn read(name: &str, header: &mut Cursor) -> Result<Self, GgufProblem> {
        let unfit = || GgufProblem::Shape(name.to_owned());
        let axes = Some(header.u32()?).filter(|&axes| axes <= MAX_AXES).ok_or_else(unfit)?;
        let mut shape = Vec::new();
        for _ in 0..axes {
            shape.insert(0, usize::try_from(header.u64()?).map_err(|_| unfit())?);
        }
        let (id, offset) = (header.u32()?, header.u64()?);
        let unknown = || GgufProblem::TensorType { name: name.to_owned(), id };
        let kind = GgmlType::from_id(id).ok_or_else(unknown)?;
        let values = shape.iter().try_fold(1_usize, |values, &length| values.checked_mul(length));
        let has_whole_blocks = shape.last().unwrap_or(&1).is_multiple_of(kind.block_values);
        let length = values.and_then(|values| (values / kind.block_values).checked_mul(kind.block_bytes));
        Ok(Self { kind, shape, offset, length: length.filter(|_| has_whole_blocks).ok_or_else(unfit)? })
    }
}

#[cfg(test)]
mod tests {
    use super::{GgufFile, GgufProblem};

    /// A key with two i16, and a Q8_0 tensor of three rows of 64, laid out as the specification says.
    fn file() -> Vec<u8> {
        let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let [word, long] = [4, 8].map(|size| move |value: u64| value.to_le_bytes()[..size].to_vec());
        let start = [b"GGUF".to_vec(), word(3), long(1), long(1)];
        let key = [text("list"), word(9), word(3), long(2), vec![0xFE, 0xFF, 7, 0]];
        let tensor = [text("weight"), word(2), long(64), long(3), word(8), long(0)];
        let mut bytes = [start.concat(), key.concat(), tensor.concat()].concat();
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        bytes.extend(1..=6 * 34);
        bytes
    }

    #[test]
    fn reads_metadata_and_blocks() {
        let file = GgufFile::parse(&file().into()).unwrap();
        assert_eq!(file.metadata["list"], serde_json::json!([-2, 7]));
        let weight = &file.tensors["weight"];
        assert_eq!((weight.kind.name, &weight.shape[..]), ("Q8_0", &[3, 64][..]));
        assert_eq!(weight.bytes, Vec::from_iter(1..=204));
    }

    #[test]
    fn refuses_q2_0_in_blocks_of_128() {
        let parse = |bytes_of_first: u64| {
            let mut bytes = [&b"GGUF\x03\0\0\0"[..], &2_u64.to_le_bytes(), &[0; 8]].concat();
            for (name, offset) in [(b'a', 0), (b'b', bytes_of_first)] {
                bytes.extend(1_u64.to_le_bytes().into_iter().chain([name, 1, 0, 0, 0]));
                bytes.extend(2048_u64.to_le_bytes().into_iter().chain([42, 0, 0, 0]));
                bytes.extend(offset.to_le_bytes());
            }
            bytes.resize(2000, 0);
            GgufFile::parse(&bytes.into())
        };
        assert_eq!(parse(2048 / 64 * 18).unwrap().tensors["b"].kind.name, "Q2_0");
        assert!(matches!(parse(2048 / 128 * 34), Err(GgufProblem::ForkedBlocks(name)) if name == "a"));
    }

    #[test]
    fn refuses_every_truncation_and_survives_any_changed_byte() {
        let whole = file();
        for at in 0..whole.len() {
            assert!(GgufFile::parse(&whole[..at].to_vec().into()).is_err(), "cut at {at}");
            let mut changed = whole.clone();
            changed[at] = 0xFF;
            if let Ok(file) = GgufFile::parse(&changed.into()) {
                assert!(file.tensors.values().all(|tensor| tensor.bytes.len() == 204), "changed at {at}");
            }
        }
        let cut = GgufFile::parse(&whole[..whole.len() - 1].to_vec().into());
        assert!(matches!(cut, Err(GgufProblem::DataCutShort(name)) if name == "weight"));
    }
}
