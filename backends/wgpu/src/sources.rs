//! Puts each routine's WGSL together, and says where a user's part of it is wrong.

use std::error::Error;
use std::ops::Range;

use include_dir::{Dir, File, include_dir};
use layerdiff_core::BackendError;
use layerdiff_gpu::{Decoder, KernelFile, MAX_OPERANDS, MAX_PLANES, Variant};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ShaderStage, Span, StorageAccess};

/// The whole WGSL text of one variant.
pub(crate) struct Shader<'a> {
    pub text: String,
    variant: Variant,
    /// The replacements, and where each lies in the text.
    places: Vec<(&'a KernelFile, Range<usize>)>,
}

impl<'a> Shader<'a> {
    pub fn new(variant: Variant, replacements: &'a [KernelFile]) -> Self {
        let (mut text, mut places, mut files) = (String::new(), Vec::new(), variant.files(replacements));
        // Declarations may come in any order, but a user's `enable` must be first.
        files.sort_by_key(|(_, replacement)| replacement.is_none());
        for (name, replacement) in files {
            let start = text.len();
            text += replacement.map_or(built_in(&format!("{name}.wgsl")), |file| &file.text);
            text.push('\n');
            places.extend(replacement.map(|file| (file, start..text.len())));
        }
        text += &variant.routine.decoder().map(choice_of_format).unwrap_or_default();
        Self { text, variant, places }
    }

    /// Parses and validates the text, and holds its entry point and bindings to what launches give.
    pub fn check(&self, capabilities: Capabilities) -> Result<(Module, ModuleInfo), BackendError> {
        let module = naga::front::wgsl::parse_str(&self.text).map_err(|error| {
            let label = error.labels().map(|(_, label)| label).find(|label| !label.is_empty());
            let label = label.filter(|&label| label != error.message()).map(|label| format!(" ({label})"));
            let message = error.message().to_owned() + &label.unwrap_or_default();
            self.error(error.labels().map(|(span, _)| span), &message)
        })?;
        let info =
            Validator::new(ValidationFlags::all(), capabilities).validate(&module).map_err(|error| {
                let causes =
                    std::iter::successors(Some(error.as_inner() as &dyn Error), |&error| error.source());
                let message = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
                // The narrowest span is the expression, and the widest its function.
                let mut spans = Vec::from_iter(error.spans().map(|(span, _)| *span));
                spans.sort_by_key(|span| span.to_range().map(|range| range.len()));
                self.error(spans, &message)
            })?;
        if !matches!(&module.entry_points[..], [entry] if entry.stage == ShaderStage::Compute) {
            return Err(self.error([], "a kernel needs exactly one @compute function"));
        }
        for (handle, variable) in module.global_variables.iter() {
            let binding = variable.binding.filter(|_| !info.get_entry_point(0)[handle].is_empty());
            if let Some(problem) =
                binding.and_then(|at| self.binding_problem(at.group, at.binding, variable.space))
            {
                return Err(self.error([module.global_variables.get_span(handle)], &problem));
            }
        }
        Ok((module, info))
    }

    fn binding_problem(&self, group: u32, binding: u32, space: AddressSpace) -> Option<String> {
        let (routine, index) = (self.variant.routine, binding as usize);
        let is_plane =
            routine.decoder().is_some() && (MAX_OPERANDS + 1..=MAX_OPERANDS + MAX_PLANES).contains(&index);
        if group != 0 || index > routine.operands() && !is_plane {
            let last = routine.operands();
            return Some(format!(
                "nothing is bound at @group({group}) @binding({binding}); this kernel has bindings 0 to {last} of group 0"
            ));
        }
        let (expected, spelled) = match binding {
            0 => (AddressSpace::Uniform, "var<uniform>, the parameters"),
            1 => {
                let access = StorageAccess::LOAD | StorageAccess::STORE;
                (AddressSpace::Storage { access }, "var<storage, read_write>, the output")
            }
            _ => (AddressSpace::Storage { access: StorageAccess::LOAD }, "var<storage, read>, an input"),
        };
        (space != expected).then(|| format!("@binding({binding}) must be {spelled}"))
    }

    /// An error at the first of `spans` that lies in a replacement, or else at the top of the first one.
    pub fn error(&self, spans: impl IntoIterator<Item = Span>, message: &str) -> BackendError {
        let locate = |span: Span| {
            let at = span.to_range()?.start;
            let (file, place) = self.places.iter().find(|(_, place)| place.contains(&at))?;
            let at = (at - place.start).min(file.text.len()) as u32;
            let location = Span::new(at, at).location(&file.text);
            Some(format!("{}:{}:{}", file.path, location.line_number, location.line_position))
        };
        let place = spans.into_iter().find_map(locate).unwrap_or_else(|| match self.places.first() {
            Some((file, _)) => format!("{}:1", file.path),
            None => format!("{:?}", self.variant.routine),
        });
        BackendError::Kernel(format!("{place}: {}", crate::failure::one_line(message)))
    }
}

/// The text of our own file at `path` under `src/kernels`.
fn built_in(path: &str) -> &'static str {
    static KERNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/kernels");
    KERNELS
        .get_file(path)
        .and_then(File::contents_utf8)
        .unwrap_or_else(|| panic!("src/kernels has no {path}"))
}

/// Tells a file that decodes several formats which of them is meant.
fn choice_of_format(decoder: Decoder) -> String {
    match decoder {
        Decoder::Microscaled(mode) => {
            format!("fn decode_chunk(index: u32) -> Chunk {{ return {}(index); }}\n", mode.name())
        }
        Decoder::Ggml(format) => {
            let kind = format.kind();
            let (name, chunks, bytes) = (kind.name.to_lowercase(), kind.block_values / 8, kind.block_bytes);
            format!(
                "const BLOCK_CHUNKS = {chunks}u;\nconst BLOCK_BYTES = {bytes}u;\n\
                 fn decode_block(block: u32, i: u32) -> Chunk {{ return {name}(block, i); }}\n"
            )
        }
        Decoder::Integers(layout) => format!("const LAYOUT = {};\n", layout.name().to_uppercase()),
        Decoder::Dense | Decoder::Affine | Decoder::Fp8 | Decoder::Nvfp4 | Decoder::Bnb4 => String::new(),
    }
}
