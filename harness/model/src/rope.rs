//! RoPE settings from a config, in either spelling, resolved as transformers resolves them.

use layerdiff_core::{Rope, RopeScaling};

use crate::ModelError;
use crate::config::Config;

const DEFAULT_THETA: f64 = 10_000.0;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// Any other key among the RoPE settings is taken to change the arithmetic.
const KNOWN_KEYS: [&str; 16] = [
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "finetuned",
    "high_freq_factor",
    "low_freq_factor",
    "max_position_embeddings",
    "mscale",
    "mscale_all_dim",
    ORIGINAL_CONTEXT,
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "truncate",
    "type",
];

/// `context` is the model's `max_position_embeddings`.
pub fn read(config: &Config, head_dim: usize, context: usize) -> Result<Rope, ModelError> {
    let newer = config.object("rope_parameters")?;
    let older = config.object("rope_scaling")?.filter(|settings| settings.keys().next().is_some());
    let settings = older.as_ref().or(newer.as_ref());
    for holder in settings.into_iter().chain([config]) {
        holder.refuse_unless("partial_rotary_factor", &1.into())?;
    }

    let holder = settings.filter(|settings| settings.value("rope_theta").is_some()).unwrap_or(config);
    let theta = holder.positive("rope_theta")?.unwrap_or(DEFAULT_THETA);
    if theta <= 1.0 {
        return Err(holder.invalid("rope_theta", "above 1"));
    }
    // Given both spellings, transformers drops the newer one with its theta, and other engines do not.
    if let Some(newer) = &newer
        && newer.positive("rope_theta")?.is_some_and(|other| other != theta)
    {
        return Err(config.invalid("rope_scaling", "merged into rope_parameters, whose rope_theta it hides"));
    }

    let scaling = match settings {
        Some(settings) => scaling(config, settings, context as f64)?,
        None => RopeScaling::Default,
    };
    Ok(Rope { head_dim, theta, scaling })
}

fn scaling(config: &Config, settings: &Config, context: f64) -> Result<RopeScaling, ModelError> {
    let original_context =
        config.positive(ORIGINAL_CONTEXT)?.or(settings.positive(ORIGINAL_CONTEXT)?).unwrap_or(context);
    let number = |key| settings.required(key, Config::positive);
    let type_key = if settings.mentions("rope_type") { "rope_type" } else { "type" };
    let scaling = match settings.text(type_key)?.unwrap_or("default") {
        "default" => RopeScaling::Default,
        "linear" => RopeScaling::Linear { factor: number("factor")? },
        "llama3" => {
            let (low_freq_factor, high_freq_factor) =
                (number("low_freq_factor")?, number("high_freq_factor")?);
            if high_freq_factor <= low_freq_factor {
                return Err(settings.invalid("high_freq_factor", "above low_freq_factor"));
            }
            RopeScaling::Llama3 {
                factor: number("factor")?,
                low_freq_factor,
                high_freq_factor,
                original_context,
            }
        }
        "yarn" => yarn(settings, context, original_context)?,
        _ => return Err(settings.unsupported(type_key, "default, linear, llama3 or yarn")),
    };
    match settings.keys().find(|key| !KNOWN_KEYS.contains(key) && settings.value(key).is_some()) {
        Some(unknown) => Err(settings.unimplemented(unknown)),
        None => Ok(scaling),
    }
}

fn yarn(settings: &Config, context: f64, original_context: f64) -> Result<RopeScaling, ModelError> {
    // For these settings, transformers reads a zero as "not given".
    let nonzero = |key| match settings.value(key) {
        Some(value) if value.as_f64() == Some(0.0) => Ok(None),
        _ => settings.positive(key),
    };
    let factor = settings.positive("factor")?.unwrap_or(context / original_context);
    let amplitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(mscale), Some(all_dim)) => amplitude(mscale) / amplitude(all_dim),
        _ => amplitude(1.0),
    };
    let (beta_slow, beta_fast) =
        (nonzero("beta_slow")?.unwrap_or(1.0), nonzero("beta_fast")?.unwrap_or(32.0));
    if beta_fast < beta_slow {
        return Err(settings.invalid("beta_fast", "at least beta_slow"));
    }
    Ok(RopeScaling::Yarn {
        factor,
        beta_slow,
        beta_fast,
        original_context,
        truncate: settings.flag("truncate")?.unwrap_or(!settings.mentions("truncate")),
        attention_factor: settings.positive("attention_factor")?.unwrap_or(implied),
    })
}
