//! Notices when llvmpipe has cut a kernel's loops short.
//!
//! It gives each thread 65,535 turns for all of its loops, and from then on silently ends every loop after one turn. A
//! right kernel would then get a wrong verdict. So a short loop runs after the kernel, and says whether it was cut.

use layerdiff_core::BackendError;
use naga::{Block, Expression, Function, FunctionArgument, Module, Span, Statement};

/// The name of the buffer that the loop uses. Its binding is the last that WebGPU allows, which no kernel will have.
pub(super) const BINDING: &str = "layerdiff_turns";

/// Declares [`BINDING`]. The number of turns is read from it, so that no compiler can unroll the loop.
pub(super) const SOURCE: &str = "
@group(0) @binding(999) var<storage, read_write> layerdiff_turns: array<u32, 2>;
fn layerdiff_count_turns() {
    var bits = 1u;
    for (var turn = 0u; turn < layerdiff_turns[0]; turn++) { bits *= 3u; }
    if bits != 27u { layerdiff_turns[1] = 1u; }
}
";

/// What is bound there: three turns, and a flag that is not yet set.
pub(super) fn counter() -> Vec<u8> {
    bytemuck::cast_slice(&[3_u32, 0, 0, 0]).to_vec()
}

/// Makes the module's one entry point call its own body, and then the loop of [`SOURCE`].
pub(super) fn instrument(module: &mut Module) {
    let is_loop = |function: &Function| function.name.as_deref() == Some("layerdiff_count_turns");
    let Some(last) = module.functions.fetch_if(is_loop) else { return };
    let entry = &mut module.entry_points[0].function;
    let outer =
        Function { name: entry.name.clone(), arguments: entry.arguments.clone(), ..Function::default() };
    let mut inner = std::mem::replace(entry, outer);
    inner.arguments.iter_mut().for_each(|FunctionArgument { binding, .. }| *binding = None);
    let argument = |index| entry.expressions.append(Expression::FunctionArgument(index), Span::UNDEFINED);
    let arguments = Vec::from_iter((0..inner.arguments.len() as u32).map(argument));
    let calls = [(module.functions.append(inner, Span::UNDEFINED), arguments), (last, Vec::new())];
    let call = |(function, arguments)| Statement::Call { function, arguments, result: None };
    entry.body = Block::from_vec(calls.map(call).into());
}

/// Looks at the [`counter`] after a run.
pub(super) fn check(counter: &[u8]) -> Result<(), BackendError> {
    if counter[4] == 0 {
        return Ok(());
    }
    Err(BackendError::InvalidCall(
        "a thread's loops took over 65,535 turns, after which llvmpipe ends them; either the kernel hangs, or the case \
         needs another adapter"
            .to_owned(),
    ))
}
