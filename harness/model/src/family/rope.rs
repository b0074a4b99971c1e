//! RoPE settings from a config, in either spelling, resolved as transformers resolves them.
//!
//! A key that transformers does not read, such as `attn_factor`, changes nothing. Nor does `mrope_section`, which
//! says which pairs follow an image's rows and columns: for text, all of them follow the position.

use layerdiff_core::{Factors, Rope, RopeScaling};

use crate::Result;
use crate::config::Config;

const SHARE: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

const QUERY_SCALE: &str = "llama_4_scaling_beta";
const LAYER_TYPES: [&str; 2] = ["sliding_attention", "full_attention"];

/// How a family reads its RoPE settings.
#[derive(Clone, Copy)]
pub struct RopeRules {
    /// The default.
    pub theta: f64,
    /// The default `partial_rotary_factor`, in a family that has partial RoPE.
    pub share: Option<f64>,
    /// Whether the family applies the [`query_scale`] that the settings may hold.
    pub has_query_scale: bool,
    /// Where each type of layer has its own settings, whether those of the sliding layers are wanted.
    pub is_sliding: Option<bool>,
}

impl RopeRules {
    pub const PLAIN: Self = Self { theta: 10_000.0, share: None, has_query_scale: false, is_sliding: None };
}

/// `context` is the model's `max_position_embeddings`.
pub fn read(config: &Config, head_dim: usize, context: usize, rules: RopeRules) -> Result<Rope> {
    let mut newer = config.object("rope_parameters")?;
    if let (Some(by_type), Some(is_sliding)) = (&newer, rules.is_sliding) {
        // Some versions of transformers save unused settings beside those of the layer types.
        if !LAYER_TYPES.iter().any(|key| by_type.mentions(key))
            && let Some(unknown) = by_type.keys().find(|key| by_type.value(key).is_some())
        {
            return Err(
                by_type.unsupported(unknown, "one object for sliding_attention and one for full_attention")
            );
        }
        newer = by_type.object(LAYER_TYPES[usize::from(!is_sliding)])?;
    }
    let is_local = rules.is_sliding == Some(true);
    let older = older_spelling(config)?.filter(|_| !is_local);
    let settings = older.as_ref().or(newer.as_ref());

    let holder_of = |key: &str| settings.filter(|settings| settings.value(key).is_some());
    let (holder, key) = match holder_of("rope_theta") {
        Some(settings) => (settings, "rope_theta"),
        None => (config, if is_local { "rope_local_base_freq" } else { "rope_theta" }),
    };
    let theta = holder.positive(key)?.unwrap_or(rules.theta);
    if theta <= 1.0 {
        return Err(holder.invalid(key, "above 1"));
    }
    // Given both spellings, transformers drops the newer one with its theta, and other engines do not.
    if let Some(newer) = &newer
        && newer.positive("rope_theta")?.is_some_and(|other| other != theta)
    {
        return Err(config.invalid("rope_scaling", "merged into rope_parameters, whose rope_theta it hides"));
    }

    let holder = holder_of(SHARE).unwrap_or(config);
    let share = holder.positive(SHARE)?.or(rules.share).unwrap_or(1.0);
    let rotated = (head_dim as f64 * share) as usize;
    settings
        .iter()
        .filter(|_| !rules.has_query_scale)
        .try_for_each(|each| each.refuse_unless(QUERY_SCALE, &0.into()))?;
    let scaling = match settings {
        Some(settings) => scaling(config, settings, context as f64, rotated / 2)?,
        None => RopeScaling::Default,
    };
    let is_proportional = matches!(scaling, RopeScaling::Proportional { .. });
    if rules.share.is_none() && !is_proportional {
        settings.into_iter().chain([config]).try_for_each(|holder| holder.refuse_unless(SHARE, &1.into()))?;
    }
    let rotary_dim = if is_proportional { head_dim } else { rotated };
    if !(2..=head_dim).contains(&rotated) || rotary_dim % 2 == 1 {
        return Err(
            holder.invalid(SHARE, &format!("a share of a head of {head_dim} that is a number of pairs"))
        );
    }
    Ok(Rope { head_dim, rotary_dim, theta, scaling })
}

/// What multiplies the queries after RoPE, if anything does.
pub fn query_scale(config: &Config, context: usize) -> Result<Option<Factors>> {
    let Some(settings) = older_spelling(config)?.or(config.object("rope_parameters")?) else {
        return Ok(None);
    };
    let period = config.size(ORIGINAL_CONTEXT)?.or(settings.size(ORIGINAL_CONTEXT)?).unwrap_or(context);
    Ok(settings.nonzero(QUERY_SCALE)?.map(|beta| Factors::Positions { beta, period }))
}

fn older_spelling(config: &Config) -> Result<Option<Config>> {
    Ok(config.object("rope_scaling")?.filter(|settings| settings.keys().next().is_some()))
}

fn scaling(config: &Config, settings: &Config, context: f64, pairs: usize) -> Result<RopeScaling> {
    let original_context =
        config.positive(ORIGINAL_CONTEXT)?.or(settings.positive(ORIGINAL_CONTEXT)?).unwrap_or(context);
    let number = |key| settings.required(key, Config::positive);
    let type_key = if settings.mentions("rope_type") { "rope_type" } else { "type" };
    Ok(match settings.text(type_key)?.unwrap_or("default") {
        "default" => RopeScaling::Default,
        "linear" => RopeScaling::Linear { factor: number("factor")? },
        "proportional" => {
            RopeScaling::Proportional { factor: settings.positive("factor")?.unwrap_or(1.0), pairs }
        }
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
        _ => return Err(settings.unsupported(type_key, "default, linear, proportional, llama3 or yarn")),
    })
}

fn yarn(settings: &Config, context: f64, original_context: f64) -> Result<RopeScaling> {
    // For these settings, transformers reads a zero as "not given".
    let nonzero = |key| settings.nonzero(key);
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
