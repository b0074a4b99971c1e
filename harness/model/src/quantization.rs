//! What a config says about the packing of each module's weight.

use std::collections::BTreeMap;

use layerdiff_core::{Affine, canonical_path};

use crate::ModelError;
use crate::config::Config;

const SUPPORTED: &str = "f32, f16, bf16 or MLX affine weights";

/// The settings of one module in MLX's affine mode.
pub struct Packing {
    pub bits: usize,
    pub group: usize,
}

/// MLX's `quantization` object. It applies only to modules that have a `.scales` tensor.
pub struct Quantization {
    general: Config,
    /// By canonical module path.
    overrides: BTreeMap<String, Config>,
}

impl Quantization {
    /// `None` for a checkpoint that is not quantized.
    pub fn read(config: &Config) -> Result<Option<Self>, ModelError> {
        // mlx-lm repeats `quantization` as `quantization_config`. Alone, that key is another library's.
        let Some(general) = config.object("quantization")? else {
            return match config.object("quantization_config")? {
                Some(other) if other.mentions("quant_method") => {
                    Err(other.unsupported("quant_method", SUPPORTED))
                }
                Some(_) => Err(config.unsupported("quantization_config", SUPPORTED)),
                None => Ok(None),
            };
        };
        let mut overrides = BTreeMap::new();
        for module in general.keys().filter(|key| general.value(key).is_some_and(|value| value.is_object())) {
            overrides.insert(canonical_path(module), general.required(module, Config::object)?);
        }
        Ok(Some(Self { general, overrides }))
    }

    /// An override replaces the general settings as a whole: what it leaves out is MLX's default.
    pub fn packing(&self, module: &str) -> Result<Packing, ModelError> {
        let settings = self.overrides.get(module).unwrap_or(&self.general);
        if settings.text("mode")?.is_some_and(|mode| mode != "affine") {
            return Err(settings.unsupported("mode", SUPPORTED));
        }
        let one_of = |key: &str, supported: &[usize], default: usize| {
            let value = settings.size(key)?.unwrap_or(default);
            let refusal = || settings.unsupported(key, &format!("one of {supported:?}"));
            supported.contains(&value).then_some(value).ok_or_else(refusal)
        };
        Ok(Packing {
            bits: one_of("bits", &Affine::BITS, 4)?,
            group: one_of("group_size", &Affine::GROUPS, 64)?,
        })
    }
}
