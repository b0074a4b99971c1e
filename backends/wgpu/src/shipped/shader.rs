//! Parses a user's WGSL, and reads what its entry point takes.

use std::error::Error;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Parameter, ParameterKind, Program, Scalar, Signature};
use naga::back::pipeline_constants::process_overrides;
use naga::valid::{Capabilities, GlobalUse, ValidationFlags, Validator};
use naga::{
    AddressSpace, ArraySize, Handle, Module, ScalarKind, ShaderStage, Span, StorageAccess, Type, TypeInner,
};

use super::loop_limit;
use super::preprocess::Source;
use crate::failure::one_line;

/// A valid module with one entry point and no overrides.
pub(super) struct Shader {
    pub module: Module,
    pub signature: Signature,
    /// One for each parameter, and then that of [`loop_limit`] if the module has it.
    pub slots: Vec<Slot>,
}

/// Where a parameter is bound.
pub(super) struct Slot {
    pub group: u32,
    pub binding: u32,
    /// A pipeline has only the bindings that its entry point uses.
    pub is_used: bool,
    /// Whether the kernel calls `arrayLength` on it.
    pub tells_length: bool,
}

impl Shader {
    pub fn new(program: &Program, limits_loops: bool) -> Result<Self, BackendError> {
        let mut source = Source::of(program)?;
        // Declarations may come in any order, and a user's `enable` must be first.
        source.text += &program.prelude;
        source.text += if limits_loops { loop_limit::SOURCE } else { "" };
        let refuse = |spans: &[Span], message: &str| {
            let place = spans.iter().find_map(|&span| source.locate(span));
            let place = place.unwrap_or_else(|| program.path.display().to_string());
            BackendError::Kernel(format!("{place}: {}", one_line(message)))
        };

        let mut module = naga::front::wgsl::parse_str(&source.text).map_err(|error| {
            let label = error.labels().map(|(_, label)| label).find(|label| !label.is_empty());
            let label = label.filter(|&label| label != error.message()).map(|label| format!(" ({label})"));
            let message = error.message().to_owned() + &label.unwrap_or_default();
            refuse(&Vec::from_iter(error.labels().map(|(span, _)| span)), &message)
        })?;
        choose_entry(&mut module, &program.entry).map_err(|problem| refuse(&[], &problem))?;
        loop_limit::instrument(&mut module);
        // naga is asked before the device, as its errors have places. What the device lacks, wgpu then says.
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
        let info = info.map_err(|error| {
            // The narrowest span is the expression, and the widest its function.
            let mut spans = Vec::from_iter(error.spans().map(|(span, _)| *span));
            spans.sort_by_key(|span| span.to_range().map(|range| range.len()));
            refuse(&spans, &with_causes(error.as_inner()))
        })?;

        let mut bound = Vec::from_iter(
            module
                .global_variables
                .iter()
                .filter_map(|(handle, variable)| Some((variable.binding?, handle, variable))),
        );
        bound.sort_by_key(|(at, _, variable)| (variable.name.as_deref() == Some(loop_limit::BINDING), *at));
        let (mut parameters, mut slots) = (Vec::new(), Vec::new());
        for (at, handle, variable) in bound {
            let (name, is_used) = (variable.name.clone(), !info.get_entry_point(0)[handle].is_empty());
            let kind = kind_of(&module, variable.ty, variable.space).ok_or_else(|| {
                refuse(&[module.global_variables.get_span(handle)], "a launch file can only bind buffers")
            })?;
            let tells_length = info.get_entry_point(0)[handle].contains(GlobalUse::QUERY);
            parameters.push(Parameter { name: name.unwrap_or_default(), kind });
            slots.push(Slot { group: at.group, binding: at.binding, is_used, tells_length });
        }
        parameters.truncate(parameters.len() - usize::from(limits_loops));

        let constant = |(name, value): &(String, f64)| {
            let found = module.overrides.iter().find(|(_, each)| each.name.as_ref() == Some(name));
            let (_, found) = found.ok_or_else(|| refuse(&[], &format!("it has no override `{name}`")))?;
            Ok((found.id.map_or(name.clone(), |id| id.to_string()), *value))
        };
        let constants = program.constants.iter().map(constant).collect::<Result<_, _>>()?;
        let entry = Some((ShaderStage::Compute, module.entry_points[0].name.as_str()));
        let settled = process_overrides(&module, &info, entry, &constants);
        let module = settled.map_err(|error| refuse(&[], &with_causes(&error)))?.0.into_owned();
        let threads = Some(module.entry_points[0].workgroup_size);
        Ok(Self { module, signature: Signature { parameters, shared: Some(0), threads }, slots })
    }
}

/// Keeps the entry point with this name, or the only one if the name is empty.
fn choose_entry(module: &mut Module, name: &str) -> Result<(), String> {
    module.entry_points.retain(|entry| entry.stage == ShaderStage::Compute);
    let all = Vec::from_iter(module.entry_points.iter().map(|entry| entry.name.as_str())).join(", ");
    module.entry_points.retain(|entry| name.is_empty() || entry.name == name);
    match module.entry_points.len() {
        1 => Ok(()),
        _ if all.is_empty() => Err("it has no @compute function".to_owned()),
        _ => Err(format!("set `entry` to one of its @compute functions: {all}")),
    }
}

fn with_causes(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

fn kind_of(module: &Module, ty: Handle<Type>, space: AddressSpace) -> Option<ParameterKind> {
    let is_writable = match space {
        AddressSpace::Storage { access } => access.contains(StorageAccess::STORE),
        AddressSpace::Uniform => false,
        _ => return None,
    };
    let inner = &module.types[ty].inner;
    let is_array = matches!(inner, TypeInner::Array { .. }) || inner.is_dynamically_sized(&module.types);
    if is_writable || is_array && space != AddressSpace::Uniform {
        return Some(ParameterKind::Pointer { element: element_of(module, ty), is_writable });
    }
    let mut fields = Vec::new();
    add_fields(module, ty, 0, &mut fields)?;
    Some(ParameterKind::Value { fields, bytes: inner.size(module.to_ctx()) as usize })
}

/// The type of the numbers in an array, which a struct with no other member may wrap.
fn element_of(module: &Module, ty: Handle<Type>) -> Option<Scalar> {
    match &module.types[ty].inner {
        TypeInner::Array { base, .. } => element_of(module, *base),
        TypeInner::Struct { members, .. } if members.len() == 1 => element_of(module, members[0].ty),
        TypeInner::Atomic(scalar) => scalar_of(*scalar),
        other => scalar_of(other.scalar()?),
    }
}

/// Adds each number of a value that starts at `offset`.
fn add_fields(
    module: &Module,
    ty: Handle<Type>,
    offset: usize,
    fields: &mut Vec<(usize, Scalar)>,
) -> Option<()> {
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) => fields.push((offset, scalar_of(scalar)?)),
        TypeInner::Vector { size, scalar } => {
            let scalar = scalar_of(scalar)?;
            fields.extend((0..size as usize).map(|lane| (offset + lane * scalar.bytes(), scalar)));
        }
        TypeInner::Array { base, size: ArraySize::Constant(count), stride } => {
            let mut offsets = (offset..).step_by(stride as usize).take(count.get() as usize);
            offsets.try_for_each(|offset| add_fields(module, base, offset, fields))?;
        }
        TypeInner::Struct { ref members, .. } => {
            members
                .iter()
                .try_for_each(|each| add_fields(module, each.ty, offset + each.offset as usize, fields))?;
        }
        _ => return None,
    }
    Some(())
}

fn scalar_of(scalar: naga::Scalar) -> Option<Scalar> {
    let letter = match scalar.kind {
        ScalarKind::Sint => 'i',
        ScalarKind::Uint => 'u',
        ScalarKind::Float => 'f',
        _ => return None,
    };
    format!("{letter}{}", 8 * scalar.width).parse().ok()
}
