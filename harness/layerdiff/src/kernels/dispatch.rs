//! Makes a dispatch of one launch, and holds its arguments against the kernel's signature.
//!
//! A kernel that is given a float for an integer, or f32 for f16, computes nonsense through no fault of its own. So every
//! difference that the signature shows is an error in the launch file.

use layerdiff_gpu::runner::{Argument, Dispatch, Parameter, ParameterKind, Program, Scalar, Signature};
use layerdiff_report::wording::count;

use super::expression::Expression;
use super::launch::{At, Language, Launch, Stop};
use super::memory::{Arrangement, Memory, Placed};
use super::numbers::{encode, is_float};
use super::parts::{Given, Type};
use super::scope::Scope;
use super::tensors::StepBuffers;

/// No kernel needs more threads than this for each value of its largest operand, and the host would take hours over them.
const MAX_THREADS_FOR_A_VALUE: f64 = 65_536.0;

/// What has to be compiled for a launch in this step.
pub(super) fn program(launch: &Launch, scope: &Scope) -> Result<Program, Stop> {
    let defines =
        launch.defines.iter().map(|(name, text)| Ok((name.clone(), text.check(text.value.text(scope))?)));
    let constants =
        launch.constants.iter().map(|(name, each)| Ok((name.clone(), each.check(each.value.number(scope))?)));
    Ok(Program {
        path: launch.source.clone(),
        prelude: scope.file.prelude.clone().unwrap_or_default(),
        includes: launch.includes.clone(),
        defines: defines.collect::<Result<_, _>>()?,
        entry: launch.entry.check(launch.entry.value.text(scope))?,
        constants: constants.collect::<Result<_, _>>()?,
    })
}

pub(super) fn dispatch(
    launch: &Launch,
    (function, signature): &(usize, Signature),
    buffers: &mut StepBuffers,
    memory: &mut Memory,
) -> Result<Dispatch, Stop> {
    let (scope, given, parameters) = (buffers.scope, &launch.arguments.value, &signature.parameters);
    if given.len() < parameters.len() || given.len() > parameters.len() && scope.file.prelude.is_none() {
        let names =
            Vec::from_iter(parameters.iter().map(|each| each.name.as_str()).filter(|name| !name.is_empty()));
        let names = if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
        let takes = count(parameters.len(), "argument");
        return Err(launch
            .arguments
            .misfit(format!("the kernel takes {takes}{names}, and is given {}", given.len())));
    }
    let mut arguments = Vec::new();
    for (index, (given, Parameter { name, kind })) in given.iter().zip(parameters).enumerate() {
        let name = if name.is_empty() { String::new() } else { format!(", `{name}`,") };
        let argument = argument(given, kind, buffers, memory)?;
        arguments.push(
            argument.map_err(|problem| given.misfit(format!("argument {}{name} {problem}", index + 1)))?,
        );
    }

    let stated = launch.threads.as_ref().map(|threads| axes(threads, scope)).transpose()?;
    let threads = signature.threads.or(stated).unwrap_or([1; 3]);
    if let Some(key) = launch.threads.as_ref().filter(|_| stated != Some(threads)) {
        return Err(key.misfit(format!("the kernel's groups have {threads:?} threads; leave `threads` out")));
    }
    let sizes = axes(&launch.grid, scope)?;
    let grid = [0, 1, 2].map(|axis| match (u64::from(sizes[axis]), u64::from(threads[axis])) {
        (groups, threads) if !launch.counts_threads => groups * threads,
        (all, _) if scope.file.language == Language::Metal => all,
        (all, threads) => all.next_multiple_of(threads),
    });
    let (results, all) = (
        scope.operands.values().map(|(values, _)| values.len()).max().unwrap_or(1),
        grid.iter().map(|&size| size as f64),
    );
    if all.product::<f64>() > MAX_THREADS_FOR_A_VALUE * results as f64 {
        return Err(launch
            .grid
            .misfit(format!("a grid of {grid:?} threads is far too large for tensors of {results} values")));
    }
    let shared = launch.shared.as_ref().map_or(Ok(Vec::new()), |shared| whole_numbers(shared, 0, scope))?;
    if signature.shared.map_or(shared.len() > 1, |blocks| blocks != shared.len()) {
        let blocks = count(signature.shared.unwrap_or(1), "size");
        let problem = format!(
            "`shared` must list {blocks} in bytes, one for each block of shared memory that the kernel takes"
        );
        return Err(launch.shared.as_ref().unwrap_or(&launch.grid).misfit(problem));
    }
    let shared = shared.into_iter().map(|bytes| bytes as usize).collect();
    Ok(Dispatch { function: *function, arguments, grid, threads, shared })
}

fn whole_numbers(sizes: &At<Vec<Expression>>, least: u32, scope: &Scope) -> Result<Vec<u32>, Stop> {
    let whole = |size: &Expression| match sizes.check(size.number(scope))? {
        size if size.is_finite() && size.fract() != 0.0 => {
            Err(sizes.misfit(format!("{size} is no whole number; use ceil")))
        }
        size if (f64::from(least)..=f64::from(u32::MAX)).contains(&size) => Ok(size as u32),
        size => Err(sizes.misfit(format!("a size cannot be {size}"))),
    };
    sizes.value.iter().map(whole).collect()
}

fn axes(sizes: &At<Vec<Expression>>, scope: &Scope) -> Result<[u32; 3], Stop> {
    let sizes = whole_numbers(sizes, 1, scope)?;
    Ok([0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1)))
}

/// The inner error says how the argument differs from what the kernel takes.
fn argument(
    given: &At<Given>,
    kind: &ParameterKind,
    buffers: &mut StepBuffers,
    memory: &mut Memory,
) -> Result<Result<Argument, String>, Stop> {
    let (scope, precision) = (buffers.scope, buffers.precision);
    let number =
        |(kind, each): &(Type, Expression)| Ok((kind.scalar(precision), given.check(each.number(scope))?));
    Ok(match (&given.value, kind) {
        (Given::Null, ParameterKind::Pointer { .. }) => Ok(Argument::Null),
        (Given::Tensor(name, _), &ParameterKind::Pointer { element, is_writable }) => match buffers
            .index(name, memory)?
        {
            None => Ok(Argument::Null),
            Some(_)
                if !is_writable
                    && scope.file.signature.outputs.contains(&name.as_str())
                    && scope.file.launches.len() == 1 =>
            {
                Err(format!("points to constants, so it cannot be the output `{name}`"))
            }
            Some(index) => check_element(&memory.tensors[index], element).map(|()| memory.argument(index)),
        },
        (Given::Numbers(numbers), &ParameterKind::Pointer { element, .. }) => {
            let numbers = numbers.iter().map(number).collect::<Result<Vec<_>, Stop>>()?;
            match element.filter(|&element| {
                element.bytes() > 1 && numbers.iter().any(|&(own, _)| !is_alike(own, element))
            }) {
                Some(element) => Err(format!("points to {element}, and is given {}", numbers[0].0)),
                None => pack(&numbers, &[], None).map(|bytes| {
                    let (name, arrangement) =
                        ("a list of numbers".to_owned(), Arrangement::flat(bytes.len()));
                    let list =
                        Placed { name, element: Scalar::U8, is_packed: true, is_written: true, arrangement };
                    let index = memory.add(list, &bytes);
                    memory.argument(index)
                }),
            }
        }
        (Given::Numbers(numbers), ParameterKind::Value { fields, bytes }) => {
            let numbers = numbers.iter().map(number).collect::<Result<Vec<_>, Stop>>()?;
            pack(&numbers, fields, Some(*bytes)).map(Argument::Bytes)
        }
        (_, ParameterKind::Value { fields, .. }) => {
            let example = fields.first().map_or(Scalar::U32, |&(_, scalar)| scalar);
            Err(format!("is no pointer; give its type and its value, as in \"{example}: width\""))
        }
    })
}

/// Whether a value of one type is read rightly as the other, which a sign does not prevent.
fn is_alike(a: Scalar, b: Scalar) -> bool {
    a == b || !is_float(a) && !is_float(b) && a.bytes() == b.bytes()
}

/// Kernels take any tensor as bytes, packed weights as any integer, and 16-bit floats as the words that hold them.
fn check_element(tensor: &Placed, taken: Option<Scalar>) -> Result<(), String> {
    let (Placed { name, element, is_packed, .. }, Some(taken)) = (tensor, taken) else { return Ok(()) };
    let is_word = matches!(element, Scalar::F16 | Scalar::Bf16) && matches!(taken, Scalar::U16 | Scalar::U32);
    if is_alike(*element, taken)
        || taken.bytes() == 1
        || is_word
        || *is_packed && (!is_float(taken) || tensor.is_written)
    {
        return Ok(());
    }
    Err(format!(
        "points to {taken}, and `{name}` is {}",
        if *is_packed { "packed".into() } else { element.to_string() }
    ))
}

/// Lays numbers out at the offsets of `fields`, or if there are none as C does. `size` is what the kernel expects.
fn pack(
    numbers: &[(Scalar, f64)],
    fields: &[(usize, Scalar)],
    size: Option<usize>,
) -> Result<Vec<u8>, String> {
    let runs = |types: Vec<Scalar>| {
        let run = |run: &[Scalar]| {
            if run.len() == 1 { run[0].to_string() } else { format!("{} × {}", run.len(), run[0]) }
        };
        Vec::from_iter(types.chunk_by(PartialEq::eq).map(run)).join(", ")
    };
    let given = || runs(numbers.iter().map(|&(scalar, _)| scalar).collect());
    let agrees = numbers.len() == fields.len()
        && numbers.iter().zip(fields).all(|(own, field)| is_alike(own.0, field.1));
    if !fields.is_empty() && !agrees {
        return Err(format!(
            "is {}, and is given {}",
            runs(fields.iter().map(|&(_, scalar)| scalar).collect()),
            given()
        ));
    }
    let mut bytes = Vec::new();
    for (index, &(scalar, value)) in numbers.iter().enumerate() {
        let (offset, scalar) =
            fields.get(index).copied().unwrap_or((bytes.len().next_multiple_of(scalar.bytes()), scalar));
        bytes.resize(offset, 0);
        bytes.extend(encode(scalar, [value]).map_err(|problem| format!("cannot be set: {problem}"))?);
    }
    let alignment = numbers.iter().map(|(scalar, _)| scalar.bytes()).max().unwrap_or(1);
    let natural = bytes.len().next_multiple_of(alignment);
    match size {
        Some(size) if fields.is_empty() && size != natural => {
            return Err(format!("has {size} bytes, and is given {}, which have {natural}", given()));
        }
        _ => bytes.resize(size.unwrap_or(natural), 0),
    }
    Ok(bytes)
}
