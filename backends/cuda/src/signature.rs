//! Reads what `reflect.h` tells of a kernel's parameters.

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Parameter, ParameterKind, Scalar};

/// The name and text of the headers that describe a kernel's parameters: for any C++, and for CUDA's types.
pub const REFLECT_HEADERS: [(&str, &str); 2] = [
    ("layerdiff/reflect.h", include_str!("reflect.h")),
    ("layerdiff/reflect_cuda.h", include_str!("reflect_cuda.h")),
];

/// The length of the header's `Words`, in words. The first counts those that follow.
pub const SIGNATURE_WORDS: usize = 16_384;

const SCALARS: [Scalar; 13] = {
    use Scalar::*;
    [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64]
};

/// The parameters that `words` describe, without their names.
pub fn read_parameters(words: &[u32]) -> Result<Vec<Parameter>, BackendError> {
    let read = || {
        let (&count, rest) = words.split_first()?;
        // The header drops what does not fit, so a full array may have been cut short.
        let rest = rest.get(..count as usize).filter(|used| used.len() < rest.len())?;
        let mut words = rest.iter().map(|&word| word as usize);
        let mut parameters = Vec::new();
        while let Some(kind) = words.next() {
            parameters.push(Parameter { name: String::new(), kind: read_kind(kind, &mut words)? });
        }
        Some(parameters)
    };
    read().ok_or_else(|| BackendError::Kernel("the kernel's parameters hold too many numbers".into()))
}

fn read_kind(kind: usize, words: &mut impl Iterator<Item = usize>) -> Option<ParameterKind> {
    const POINTER: usize = 1;
    const VALUE: usize = 2;
    if kind != VALUE {
        let element = SCALARS.get(words.next()?).copied();
        return Some(ParameterKind::Pointer { element, is_writable: kind == POINTER });
    }
    let (bytes, count) = (words.next()?, words.next()?);
    let fields = (0..count).map(|_| Some((words.next()?, *SCALARS.get(words.next()?)?)));
    Some(ParameterKind::Value { fields: fields.collect::<Option<_>>()?, bytes })
}
