//! Tests of what can be known of Metal on a machine that has none.

#[cfg(test)]
mod tests {
    use layerdiff_gpu::Routine;
    use naga::back::{msl, pipeline_constants};
    use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
    use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
    use naga::{Expression, MathFunction, Module, ResourceBinding, ShaderStage};

    use crate::bind_groups::{OUTPUTS, PARAMETERS};
    use crate::sources::source;

    /// No optional feature is allowed.
    fn parse(routine: Routine) -> (Module, ModuleInfo) {
        let module = naga::front::wgsl::parse_str(&source(routine)).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module).unwrap();
        (module, info)
    }

    /// The versions of Metal's language in macOS 11, the first on Apple silicon, and in macOS 26.
    const LANGUAGES: [(u8, u8); 2] = [(2, 3), (4, 0)];

    /// Takes the steps that wgpu's Metal backend takes to make a compute pipeline.
    fn translate(routine: Routine, language: (u8, u8)) -> Result<String, Box<dyn std::error::Error>> {
        let (module, info) = parse(routine);
        let entry = module.entry_points[0].name.as_str();
        let (module, info) = pipeline_constants::process_overrides(
            &module,
            &info,
            Some((ShaderStage::Compute, entry)),
            &Default::default(),
        )?;
        let pipeline = msl::PipelineOptions {
            entry_point: Some((ShaderStage::Compute, entry.to_owned())),
            vertex_pulling_transform: true,
            ..Default::default()
        };
        let (text, mut translated) = msl::write_string(&module, &info, &options(entry, language), &pipeline)?;
        translated.entry_point_names.remove(0)?;
        Ok(text)
    }

    /// What wgpu makes of our bindings: a slot for each, then one for the buffers' sizes, which its bounds checks read.
    fn options(entry: &str, lang_version: (u8, u8)) -> msl::Options {
        let bindings = PARAMETERS[1] as u8 + 1;
        let slot = |index: u8| {
            let target = msl::BindTarget {
                buffer: Some(index),
                mutable: OUTPUTS.contains(&index.into()),
                ..Default::default()
            };
            (ResourceBinding { group: 0, binding: index.into() }, target)
        };
        let resources = msl::EntryPointResources {
            resources: (0..bindings).map(slot).collect(),
            immediates_buffer: None,
            sizes_buffer: Some(bindings),
        };
        msl::Options {
            lang_version,
            fake_missing_bindings: false,
            per_entry_point_map: [(entry.to_owned(), resources)].into(),
            bounds_check_policies: BoundsCheckPolicies {
                index: BoundsCheckPolicy::Restrict,
                buffer: BoundsCheckPolicy::Restrict,
                image_load: BoundsCheckPolicy::Restrict,
                binding_array: BoundsCheckPolicy::Unchecked,
            },
            force_loop_bounding: false,
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        }
    }

    #[test]
    fn every_kernel_translates() {
        let in_each_language = |routine| LANGUAGES.map(|language| translate(routine, language).unwrap());
        let kernels = Vec::from_iter(Routine::all().flat_map(in_each_language));
        assert_eq!(kernels.len(), 2 * Routine::all().count());
        for text in kernels {
            // The result has its real slot, and its accesses are checked against its size.
            for part in ["kernel void", "[[buffer(1)]]", "[[buffer(10)]]", "_buffer_sizes.size"] {
                assert!(text.contains(part), "no {part} in {text}");
            }
        }
    }

    /// Under fast-math, each of these is inaccurate, overflows or flushes.
    #[test]
    fn no_kernel_has_a_known_trap() {
        use MathFunction::{Cos, Pow, Sin, Tanh, Unpack2x16float};
        for routine in Routine::all() {
            let (module, _) = parse(routine);
            let entry = &module.entry_points[0];
            assert_eq!(entry.workgroup_size, [routine.threads() as u32, 1, 1], "{routine:?}");
            assert!((64..=256).contains(&routine.threads()), "{routine:?}");
            let functions = module.functions.iter().map(|(_, function)| function).chain([&entry.function]);
            for (_, expression) in functions.flat_map(|function| function.expressions.iter()) {
                let is_trap = matches!(
                    expression,
                    Expression::Math { fun: Sin | Cos | Tanh | Pow | Unpack2x16float, .. }
                );
                assert!(!is_trap, "{routine:?} has {expression:?}");
            }
        }
    }
}
