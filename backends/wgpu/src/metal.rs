//! What can be known of Metal on a machine that has none.

use layerdiff_core::BackendError;
use layerdiff_core::launch::Routine;
use naga::back::msl;
use naga::valid::Capabilities;

use crate::sources::Source;

/// The version of Metal's language in macOS 11, the first on Apple silicon.
const OLDEST_LANGUAGE: (u8, u8) = (2, 3);

/// Every kernel, with every decoder, in Metal's language. It needs no adapter, and allows no optional feature.
pub fn translate_all() -> Result<Vec<String>, BackendError> {
    let options = msl::Options { lang_version: OLDEST_LANGUAGE, ..Default::default() };
    let translate = |routine: Routine| {
        let source = Source::new(routine.into(), &[]);
        let (module, info) = source.check(Capabilities::empty())?;
        let refuse = |cause: &dyn std::error::Error| source.error([], &cause.to_string());
        let (text, mut translated) = msl::write_string(&module, &info, &options, &Default::default())
            .map_err(|cause| refuse(&cause))?;
        translated.entry_point_names.remove(0).map_err(|cause| refuse(&cause))?;
        Ok(text)
    };
    Routine::all().map(translate).collect()
}

#[cfg(test)]
mod tests {
    use layerdiff_core::launch::THREADS;
    use naga::{Expression, MathFunction};

    use super::*;

    #[test]
    fn every_kernel_translates() {
        let kernels = translate_all().unwrap();
        assert_eq!(
            kernels.iter().filter(|text| text.contains("kernel void")).count(),
            Routine::all().count()
        );
    }

    /// Under fast-math, each of these is inaccurate, overflows or flushes.
    #[test]
    fn no_kernel_has_a_known_trap() {
        use MathFunction::{Cos, Pow, Sin, Tanh, Unpack2x16float};
        for routine in Routine::all() {
            let (module, _) = Source::new(routine.into(), &[]).check(Capabilities::empty()).unwrap();
            let entry = &module.entry_points[0];
            assert_eq!(entry.workgroup_size, [THREADS as u32, 1, 1], "{routine:?}");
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
