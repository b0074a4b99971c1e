//! Runs Metal source on the CPU.
//!
//! clang's preprocessor expands the file. Its declarations are then cut down to those that the entry point reaches, rewritten
//! as C++, and compiled after the headers in `include`, which stand in for Metal's standard library.

mod constants;
mod declarations;
mod entry;
mod lockstep;
mod order;
mod overloads;
mod parameters;
mod rewrite;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::BTreeMap;

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::{Dispatch, ParameterKind, Program, Runner, Signature};

use self::declarations::Declaration;
use self::parameters::Binding;
use self::tokens::{Token, spell};
use crate::compiler::Compiler;
use crate::runner::{FrontEnd, HostRunner, Limits, Translation};

macro_rules! headers {
    ($($name:literal),*) => { &[$((concat!("metal/", $name), include_str!(concat!("include/", $name)))),*] };
}

/// Metal's standard library. Each header uses those before it.
const LIBRARY: &[(&str, &str)] = headers![
    "traits.h",
    "scalar.h",
    "vector.h",
    "matrix.h",
    "integer.h",
    "math.h",
    "lanes.h",
    "simd.h",
    "simd_matrix.h",
    "atomic.h",
    "entry.h"
];

/// Apple's headers. They are empty here, since every file gets the whole library.
const APPLE_HEADERS: &str = "metal_stdlib metal_array metal_atomic metal_common metal_compute metal_geometric \
    metal_integer metal_limits metal_logging metal_math metal_matrix metal_pack metal_packed_vector metal_quadgroup \
    metal_raytracing metal_relational metal_simdgroup metal_simdgroup_matrix metal_tensor metal_texture metal_type_traits \
    metal_types metal_uniform metal_utility simd/simd.h MetalPerformancePrimitives/MetalPerformancePrimitives.h";

const FLAGS: &[&str] = &[
    "-nostdinc",
    "-fno-exceptions",
    "-fno-show-column",
    "-fsigned-char",
    "-Wno-c++11-narrowing",
    // `half` has its own arithmetic, and is not widened to float.
    "-Xclang",
    "-fnative-half-type",
    "-Xclang",
    "-fnative-half-arguments-and-returns",
    // Swizzles are properties.
    "-fdeclspec",
    // `vector.h` explains this.
    "-fmax-type-align=1",
    // A variable that was never set is NaN, and not what happened to be in a register.
    "-ftrivial-auto-var-init=pattern",
    // What C++ leaves undefined here merely gives some value on a GPU, or runs for ever.
    "-fno-strict-float-cast-overflow",
    "-fno-strict-return",
    "-fno-finite-loops",
];

/// Runs Metal kernels on the CPU, which is never a GPU run. It needs clang: `clang++`, or the one that `CXX` names.
pub fn metal_runner() -> Result<impl Runner + use<>, BackendError> {
    HostRunner::new(Metal::new()?).map(MetalOnHost)
}

/// The names of the parameters that a Metal entry point takes as references to constants, which a Mac's reflection does not
/// tell from pointers. It needs clang, as [`metal_runner`] does, and refuses the same unknown names.
pub fn metal_references(program: &Program) -> Result<Vec<String>, BackendError> {
    let text = Metal::new()?.preprocess(program)?;
    let all = declarations::of_file(&tokens::read(&text).map_err(BackendError::Kernel)?);
    let entry = entry::find(&all, program).map_err(BackendError::Kernel)?;
    constants::check(&all, program).map_err(BackendError::Kernel)?;
    Ok(entry.parameters.into_iter().filter_map(parameters::reference).collect())
}

/// Puts the loader's word on a function constant into the user's terms.
struct MetalOnHost(HostRunner<Metal>);

impl Runner for MetalOnHost {
    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError> {
        self.0.compile(program).map_err(|error| {
            constants::missing(&error.to_string(), program).map_or(error, BackendError::Kernel)
        })
    }

    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError> {
        self.0.run(buffers, dispatches)
    }
}

struct Metal {
    compiler: Compiler,
}

impl FrontEnd for Metal {
    /// Those of Apple silicon.
    const LIMITS: Limits = Limits {
        groups: [u32::MAX; 3],
        threads: [1024; 3],
        group_threads: 1024,
        shared_bytes: 32 << 10,
        has_partial_groups: true,
    };

    fn describe(&self) -> Description {
        Description { name: "metal-on-host".into(), device: "Metal kernels run on the CPU, not a GPU".into() }
    }

    fn translate(&self, program: &Program) -> Result<Translation, BackendError> {
        let text = self.preprocess(program)?;
        let all = declarations::of_file(&tokens::read(&text).map_err(BackendError::Kernel)?);
        let entry = entry::find(&all, program).map_err(BackendError::Kernel)?;
        constants::check(&all, program).map_err(BackendError::Kernel)?;
        let source = as_cpp(&all, entry.pointer.clone(), program)?;

        let bindings = entry.parameters.iter().map(|tokens| Binding::of(tokens));
        let bindings = bindings.collect::<Result<Vec<_>, _>>().map_err(BackendError::Kernel)?;
        let values = self.evaluate(&all, &entry.pointer, &bindings, program)?;
        let pointer = format!("{}layerdiff_entry", entry.pointer.qualifier());
        let call = parameters::call(&pointer, &bindings, |tokens| values[&spell(tokens)])
            .map_err(BackendError::Kernel)?;
        let (compiler, shared) = (self.compiler.clone(), Some(call.shared));
        Ok(Translation { compiler, source: source + &call.source, names: call.names, shared })
    }
}

impl Metal {
    fn new() -> Result<Self, BackendError> {
        let named = std::env::var_os("CXX").into_iter().chain(["clang++".into()]);
        let mut found = named.filter_map(|program| Compiler::new(program).ok());
        let mut compiler = found.find(|compiler| compiler.is_clang).ok_or_else(|| {
            BackendError::Unavailable(
                "metal-on-host needs clang++ 14 or later; install clang, or set CXX to it".into(),
            )
        })?;
        compiler.flags.extend(FLAGS.iter().map(Into::into));
        compiler.headers.extend(LIBRARY.iter().chain(headers!["macros.h"]));
        compiler.headers.extend(APPLE_HEADERS.split_whitespace().map(|name| (name, "")));
        Ok(Self { compiler })
    }

    fn preprocess(&self, program: &Program) -> Result<String, BackendError> {
        let path = std::fs::File::open(&program.path).and_then(|_| std::path::absolute(&program.path));
        let path = path.map_err(|cause| {
            BackendError::Kernel(format!("cannot read {}: {cause}", program.path.display()))
        })?;
        let (prelude, path) = (&program.prelude, path.display());
        let source =
            format!("#include \"metal/macros.h\"\n#line 1 \"prelude\"\n{prelude}\n#include \"{path}\"\n");
        self.compiler.preprocess(&source, program)
    }

    /// The value of each index and condition of the parameters, by its text.
    ///
    /// Most are a number or a constant that was given. The compiler works out any others, and reports each as the size of a
    /// parameter of a kernel that does nothing.
    fn evaluate<'a>(
        &self,
        all: &[Declaration<'a>],
        pointer: &Declaration<'a>,
        bindings: &[Binding<'_, 'a>],
        program: &Program,
    ) -> Result<BTreeMap<String, usize>, BackendError> {
        let (mut values, mut unknown) = (BTreeMap::new(), Vec::new());
        for tokens in bindings.iter().flat_map(|binding| [binding.index, binding.condition]).flatten() {
            let text = spell(tokens);
            let given = program.constants.iter().rfind(|pair| pair.0 == text).map(|pair| pair.1 as usize);
            match given.or_else(|| text.parse().ok()) {
                Some(value) => drop(values.insert(text, value)),
                None => unknown.push(tokens),
            }
        }
        if unknown.is_empty() {
            return Ok(values);
        }
        let at = &pointer.tokens[0];
        let report = |tokens: &&[Token<'a>]| {
            let (start, end) = ("words->push(layerdiff::VALUE), words->push(", "), words->push(0);");
            [&[at.with_text(start)], *tokens, &[at.with_text(end)]].concat()
        };
        let head = "LAYERDIFF_EXPORT void layerdiff_run() {} LAYERDIFF_EXPORT void layerdiff_describe(layerdiff::Words* words)";
        let tokens = vec![
            at.with_text(head),
            Token { inner: unknown.iter().flat_map(report).collect(), ..at.with_text("{") },
        ];
        let source = as_cpp(all, Declaration { scope: pointer.scope.clone(), tokens }, program)?;
        for (tokens, reported) in unknown.into_iter().zip(self.compiler.compile(&source)?.parameters()?) {
            if let ParameterKind::Value { bytes, .. } = reported.kind {
                values.insert(spell(tokens), bytes);
            }
        }
        Ok(values)
    }
}

/// The library, the declarations that `root` reaches, and `root`, all in C++.
fn as_cpp<'a>(
    all: &[Declaration<'a>],
    root: Declaration<'a>,
    program: &Program,
) -> Result<String, BackendError> {
    let mut reached = declarations::reached(all, &root.tokens);
    reached.push(root);
    for declaration in &reached {
        parameters::refuse_unsupported(&declaration.tokens).map_err(BackendError::Kernel)?;
    }
    constants::define(&mut reached, &program.constants);
    overloads::merge(&mut reached);
    lockstep::add_meetings(&mut reached);
    order::track(&mut reached);
    let tokens = rewrite::rewrite(&declarations::join(reached));
    let includes: String = LIBRARY.iter().map(|header| format!("#include \"{}\"\n", header.0)).collect();
    let (swizzles, source) = (rewrite::swizzles(&tokens), tokens::print(&tokens));
    Ok(format!("#include \"layerdiff/call.h\"\n{swizzles}{includes}{source}"))
}
