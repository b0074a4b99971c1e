//! The roundings that a quantized checkpoint's config tells engines to make, or leaves them free to.

use layerdiff_core::{Allow, Rounding};

use crate::Result;
use crate::config::Config;

/// What a healthy engine may round because the checkpoint is quantized. Many engines round less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IntendedRoundings {
    /// For each, the nearest rounding that can be declared.
    pub roundings: Allow,
    /// Whether an engine may lose more than those do, as when a calibrated scale clips large values.
    pub may_lose_more: bool,
}

impl IntendedRoundings {
    /// From the `quantization_config` of one `method`, in the model's `config`.
    pub(super) fn read(method: &str, settings: &Config, config: &Config) -> Result<Self> {
        let mut intended = Self::default();
        // The libraries dequantize into the type of the scales or of the model, whatever type the activations have.
        if method != "fp8" {
            intended.add(Rounding::F16Weights, true);
            if ["dtype", "torch_dtype"].iter().all(|key| config.text(key).ok().flatten() != Some("float16")) {
                intended.add(Rounding::Bf16Weights, true);
            }
        } else {
            intended.add(Rounding::Fp8Activations, settings.text("activation_scheme")? != Some("static"));
        }
        let groups = settings.objects_in("config_groups")?;
        for (group, key) in
            groups.iter().flat_map(|group| [(group, "input_activations"), (group, "output_activations")])
        {
            let Some(scheme) = group.object(key)? else { continue };
            let (rounding, is_listed) = match kind(&scheme)? {
                (true, 8) => (Rounding::Fp8Activations, true),
                (false, 8) => (Rounding::Int8Activations, true),
                kind => (Rounding::Fp4Activations, kind == (true, 4)),
            };
            let is_dynamic =
                scheme.value("dynamic") == Some(&true.into()) && scheme.text("strategy")? != Some("tensor");
            intended.add(rounding, is_listed && is_dynamic && key == "input_activations");
        }
        // ModelOpt's own file has no groups, and only names its algorithms.
        for scheme in settings.objects_in("quantized_layers")?.iter().chain([settings]) {
            match scheme.text("quant_algo")? {
                Some("NVFP4") => intended.add(Rounding::Fp4Activations, false),
                Some("FP8" | "W4A8_NVFP4_FP8") => intended.add(Rounding::Fp8Activations, false),
                Some("FP8_PER_CHANNEL_PER_TOKEN" | "FP8_PB_WO") => {
                    intended.add(Rounding::Fp8Activations, true)
                }
                _ => {}
            }
        }
        for key in
            ["kv_cache_scheme", "kv_cache_quant_algo"].into_iter().filter(|key| settings.value(key).is_some())
        {
            let kind = match settings.text(key) {
                Ok(name) => (name != Some("INT8"), if matches!(name, Some("FP8" | "INT8")) { 8 } else { 4 }),
                Err(_) => kind(&settings.required(key, Config::object)?)?,
            };
            let rounding = match kind {
                (true, 8) => Rounding::Fp8Cache,
                (false, 8) => Rounding::Int8Cache,
                _ => Rounding::Int4Cache,
            };
            intended.add(rounding, false);
        }
        Ok(intended)
    }

    fn add(&mut self, rounding: Rounding, is_covered: bool) {
        *self = Self {
            roundings: self.roundings.with(rounding),
            may_lose_more: self.may_lose_more || !is_covered,
        };
    }
}

/// Whether a scheme of compressed-tensors has floats for codes, and their bits.
fn kind(scheme: &Config) -> Result<(bool, usize)> {
    Ok((scheme.text("type")? == Some("float"), scheme.size("num_bits")?.unwrap_or(8)))
}
