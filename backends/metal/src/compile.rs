//! Compiles an entry point into a pipeline, and reads its signature from Metal's reflection.

use std::ptr::NonNull;

use layerdiff_core::BackendError;
use layerdiff_cuda::compile_error;
use layerdiff_gpu::runner::{Parameter, ParameterKind, Program, Scalar, Signature};
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSError, NSString};
use objc2_metal::{
    MTLArrayType, MTLBinding, MTLBindingAccess, MTLBindingType, MTLBufferBinding, MTLComputePipelineState,
    MTLDataType, MTLDevice, MTLFunction, MTLFunctionConstantValues, MTLLibrary, MTLPipelineOption,
    MTLStructType,
};

/// A compiled entry point.
pub(crate) struct Pipeline {
    pub state: Retained<ProtocolObject<dyn MTLComputePipelineState>>,
    pub signature: Signature,
    /// The buffer index of each parameter of the signature.
    pub buffers: Vec<usize>,
    /// The index of each `threadgroup` parameter.
    pub blocks: Vec<usize>,
}

fn refused(error: Retained<NSError>) -> BackendError {
    compile_error(&error.localizedDescription().to_string())
}

pub(crate) fn compile(
    device: &ProtocolObject<dyn MTLDevice>,
    program: &Program,
) -> Result<Pipeline, BackendError> {
    let (source, name) = crate::source::flatten(program)?;
    let library =
        device.newLibraryWithSource_options_error(&NSString::from_str(&source), None).map_err(refused)?;
    // Reflection shows a reference as a pointer, so this comes from the source. It also refuses unknown names.
    let references = layerdiff_host::metal_references(program)?;
    let function = specialise(&library, &NSString::from_str(name), program)?;
    let (options, mut reflection) =
        (MTLPipelineOption::BindingInfo | MTLPipelineOption::BufferTypeInfo, None);
    // SAFETY: the function is specialised, and comes from this device.
    let state = unsafe {
        device.newComputePipelineStateWithFunction_options_reflection_error(
            &function,
            options,
            Some(&mut reflection),
        )
    };
    let state = state.map_err(refused)?;
    let reflection =
        reflection.ok_or_else(|| BackendError::Kernel("Metal tells nothing of its parameters".into()))?;
    let mut bindings = reflection.bindings().to_vec();
    bindings.sort_by_key(|binding| binding.index());
    let (mut parameters, mut buffers, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
    for binding in bindings {
        let name = binding.name().to_string();
        match binding.r#type() {
            MTLBindingType::ThreadgroupMemory => blocks.push(binding.index()),
            MTLBindingType::Buffer => {
                buffers.push(binding.index());
                // SAFETY: a binding of this type is a buffer binding.
                let buffer =
                    unsafe { Retained::cast_unchecked::<ProtocolObject<dyn MTLBufferBinding>>(binding) };
                parameters.push(Parameter { kind: kind_of(&buffer, references.contains(&name)), name });
            }
            _ => {
                return Err(BackendError::Kernel(format!(
                    "`{name}` is no buffer, and a launch gives only buffers"
                )));
            }
        }
    }
    let signature = Signature { parameters, shared: Some(blocks.len()), threads: None };
    Ok(Pipeline { state, signature, buffers, blocks })
}

/// The function with the values of its constants.
fn specialise(
    library: &ProtocolObject<dyn MTLLibrary>,
    name: &NSString,
    program: &Program,
) -> Result<Retained<ProtocolObject<dyn MTLFunction>>, BackendError> {
    let refuse =
        |why: String| BackendError::Kernel(format!("{}: `{}` {why}", program.path.display(), program.entry));
    let function = library.newFunctionWithName(name).ok_or_else(|| refuse("is no entry point".into()))?;
    let values = MTLFunctionConstantValues::new();
    for constant in function.functionConstantsDictionary().allValues() {
        let name = constant.name();
        match program.constants.iter().rfind(|pair| pair.0 == name.to_string()) {
            Some(&(_, value)) => {
                let bits = encode(constant.r#type(), value);
                let bits = bits.ok_or_else(|| {
                    refuse(format!("cannot take {value} for its function constant `{name}`"))
                })?;
                // SAFETY: the low bytes of `bits`, which come first, are a value of the constant's type.
                unsafe {
                    values.setConstantValue_type_withName(
                        NonNull::from(&bits).cast(),
                        constant.r#type(),
                        &name,
                    )
                };
            }
            None if constant.required() => {
                return Err(refuse(format!("needs the function constant `{name}`")));
            }
            None => {}
        }
    }
    library.newFunctionWithName_constantValues_error(name, &values).map_err(refused)
}

/// The bits of a number, if a scalar of this type can hold it.
fn encode(kind: MTLDataType, value: f64) -> Option<u64> {
    let (scalar, 1) = numbers(kind)? else { return None };
    let past = 2f64.powi(8 * scalar.bytes() as i32);
    let range = match scalar {
        Scalar::F32 => return Some((value as f32).to_bits().into()),
        Scalar::F16 => return Some(half::f16::from_f64(value).to_bits().into()),
        Scalar::Bf16 => return Some(half::bf16::from_f64(value).to_bits().into()),
        Scalar::Bool => 0.0..2.0,
        Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => -past / 2.0..past / 2.0,
        _ => 0.0..past,
    };
    (range.contains(&value) && value.fract() == 0.0).then_some(value as i128 as u64)
}

/// The type and the count of the numbers in a scalar or a vector. Metal numbers each vector type after its scalar.
fn numbers(kind: MTLDataType) -> Option<(Scalar, usize)> {
    use MTLDataType as M;
    use Scalar::*;
    let metal = [
        M::Bool,
        M::Char,
        M::UChar,
        M::Short,
        M::UShort,
        M::Int,
        M::UInt,
        M::Long,
        M::ULong,
        M::Half,
        M::BFloat,
        M::Float,
    ];
    let mut pairs = metal.into_iter().zip([Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32]);
    pairs
        .find(|(first, _)| (first.0..first.0 + 4).contains(&kind.0))
        .map(|(first, scalar)| (scalar, kind.0 - first.0 + 1))
}

fn kind_of(buffer: &ProtocolObject<dyn MTLBufferBinding>, is_reference: bool) -> ParameterKind {
    let (kind, is_writable) = (buffer.bufferDataType(), buffer.access() != MTLBindingAccess::ReadOnly);
    if !is_reference {
        return ParameterKind::Pointer { element: numbers(kind).map(|(scalar, _)| scalar), is_writable };
    }
    let array = buffer.bufferPointerType().and_then(|pointer| pointer.elementArrayType());
    let fields = fields(0, kind, buffer.bufferStructType(), array).unwrap_or_default();
    ParameterKind::Value { fields, bytes: buffer.bufferDataSize() }
}

/// Each number in a value that starts at `start`, or `None` if it has anything else, such as a matrix.
fn fields(
    start: usize,
    kind: MTLDataType,
    members: Option<Retained<MTLStructType>>,
    array: Option<Retained<MTLArrayType>>,
) -> Option<Vec<(usize, Scalar)>> {
    let parts: Option<Vec<_>> = match kind {
        MTLDataType::Struct => (members?.members().iter())
            .map(|member| {
                fields(start + member.offset(), member.dataType(), member.structType(), member.arrayType())
            })
            .collect(),
        MTLDataType::Array => {
            let array = array?;
            let starts = (0..array.arrayLength()).map(|index| start + index * array.stride());
            starts
                .map(|at| {
                    fields(at, array.elementType(), array.elementStructType(), array.elementArrayType())
                })
                .collect()
        }
        _ => {
            let (scalar, count) = numbers(kind)?;
            return Some((0..count).map(|index| (start + index * scalar.bytes(), scalar)).collect());
        }
    };
    Some(parts?.concat())
}
