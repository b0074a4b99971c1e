//! What a config says about the packing of each module's weight.

use std::collections::BTreeMap;
use std::path::Path;

use layerdiff_core::{Affine, FloatMode};
use safetensors::Dtype;
use serde_json::Value;

use super::IntendedRoundings;
use super::library::{Library, SETTINGS_FILES};
use crate::config::Config;
use crate::{Result, StoredTensor, canonical_path};

const SUPPORTED: &str =
    "f32, f16, bf16, MLX's modes, fp8, gptq, awq, compressed-tensors, modelopt, bitsandbytes or mxfp4";
/// The tile of FP8 with one scale for each matrix, which is how Ministral 3 is published.
pub const WHOLE_MATRIX: [usize; 2] = [usize::MAX; 2];

/// The settings of one module.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    Affine {
        bits: usize,
        group: usize,
    },
    Microscaled(FloatMode),
    /// The rows and columns of a tile.
    Fp8([usize; 2]),
}

impl Packing {
    /// Consecutive values of a row that share a scale.
    pub fn group(self) -> usize {
        match self {
            Self::Affine { group, .. } | Self::Fp8([_, group]) => group,
            Self::Microscaled(mode) => mode.group(),
        }
    }

    /// Each of MLX's packings that gives rows of these `codes` and `scales`, with the values that a row then holds.
    pub fn fitting(codes: &StoredTensor, scales: &StoredTensor) -> Vec<(Self, usize)> {
        let affine = |bits| Affine::GROUPS.map(|group| (Self::Affine { bits, group }, bits));
        // The float modes keep a scale in a byte, and the affine mode never does.
        let candidates = match scales.dtype {
            Dtype::U8 => vec![FloatMode::ALL.map(|mode| (Self::Microscaled(mode), mode.bits()))],
            _ => Affine::BITS.map(affine).to_vec(),
        };
        let fit = |(packing, bits): (Self, usize)| {
            let columns = scales.shape.last()?.checked_mul(packing.group())?;
            (columns.checked_mul(bits)? == codes.shape.last()?.checked_mul(32)?).then_some((packing, columns))
        };
        candidates.into_iter().flatten().filter_map(fit).collect()
    }
}

/// It applies only to modules whose tensors are packed.
pub enum Quantization {
    /// MLX's `quantization` object, with its overrides by canonical module path.
    Mlx { general: Config, overrides: BTreeMap<String, Config> },
    /// transformers' `quantization_config` of the method `fp8`, with the rows and columns of a tile.
    Fp8([usize; 2]),
    /// Any other method. Its modules are read by the library's own code, and have no [`Packing`].
    Library(Library),
}

impl Quantization {
    /// `None` for a checkpoint that is not quantized.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        // mlx-lm repeats `quantization` as `quantization_config`. Alone, that key is another library's.
        let Some(general) = config.object("quantization")? else {
            let Some((holder, settings)) = settings_in(config)? else { return Ok(None) };
            let method =
                method_of(&settings)?.ok_or_else(|| holder.unsupported("quantization_config", SUPPORTED))?;
            return Self::of_method(method, &settings).map(Some);
        };
        let mut overrides = BTreeMap::new();
        for module in general.keys().filter(|key| general.value(key).is_some_and(|value| value.is_object())) {
            overrides.insert(canonical_path(module), general.required(module, Config::object)?);
        }
        Ok(Some(Self::Mlx { general, overrides }))
    }

    /// From one of the [`SETTINGS_FILES`], which stands for this `method`.
    pub fn read_file(path: &Path, method: &str) -> Result<Self> {
        Self::of_method(method, &settings_in_file(path)?)
    }

    fn of_method(method: &str, settings: &Config) -> Result<Self> {
        match Library::read(method, settings)? {
            Some(library) => Ok(Self::Library(library)),
            None if method == "fp8" => Ok(Self::Fp8(fp8_tile(settings)?)),
            None => Err(settings.unsupported("quant_method", SUPPORTED)),
        }
    }

    /// The roundings that the checkpoint in `folder` intends, whose config is `config`.
    pub fn intended_roundings(folder: &Path, config: &Config) -> Result<IntendedRoundings> {
        if let Some((_, settings)) = settings_in(config)? {
            let method = method_of(&settings)?.filter(|_| config.value("quantization").is_none());
            return method
                .map_or(Ok(Default::default()), |method| IntendedRoundings::read(method, &settings, config));
        }
        match SETTINGS_FILES.iter().find(|(file, ..)| folder.join(file).is_file()) {
            Some((file, _, method)) => {
                IntendedRoundings::read(method, &settings_in_file(&folder.join(file))?, config)
            }
            None => Ok(Default::default()),
        }
    }

    /// An override replaces the general settings as a whole: what it leaves out is MLX's default.
    pub fn packing(&self, module: &str) -> Result<Option<Packing>> {
        match self {
            Self::Mlx { general, overrides } => {
                mlx_packing(overrides.get(module).unwrap_or(general)).map(Some)
            }
            Self::Fp8(tile) => Ok(Some(Packing::Fp8(*tile))),
            Self::Library(_) => Ok(None),
        }
    }

    /// Whether the module's packing is to be read off its shapes. mlx-lm does so for every module that has no
    /// override, as the general settings of a mixed recipe hold only for some.
    pub fn leaves_open(&self, module: &str) -> bool {
        matches!(self, Self::Mlx { overrides, .. } if !overrides.contains_key(module))
    }
}

/// The object that has a `quantization_config`, and that. A multimodal model may have it for its text model alone.
fn settings_in(config: &Config) -> Result<Option<(Config, Config)>> {
    for holder in [config.clone()].into_iter().chain(config.object("text_config")?) {
        if let Some(settings) = holder.object("quantization_config")? {
            return Ok(Some((holder, settings)));
        }
    }
    Ok(None)
}

fn settings_in_file(path: &Path) -> Result<Config> {
    let file = Config::read(path)?;
    Ok(file.object("quantization")?.unwrap_or(file))
}

/// Early releases of ModelOpt and bitsandbytes do not name themselves.
fn method_of(settings: &Config) -> Result<Option<&str>> {
    let is_set = |key| settings.value(key).is_some_and(|value| value != false);
    let implied = [("quant_algo", "modelopt"), ("load_in_4bit", "bitsandbytes")]
        .into_iter()
        .find(|(key, _)| is_set(key));
    Ok(settings.text("quant_method")?.or(implied.map(|(_, method)| method)))
}

fn mlx_packing(settings: &Config) -> Result<Packing> {
    let one_of = |key: &str, supported: &[usize], default: usize| {
        let value = settings.size(key)?.unwrap_or(default);
        let refusal = || settings.unsupported(key, &format!("one of {supported:?}"));
        supported.contains(&value).then_some(value).ok_or_else(refusal)
    };
    let Some(name) = settings.text("mode")?.filter(|&mode| mode != "affine") else {
        let (bits, group) = (one_of("bits", &Affine::BITS, 4)?, one_of("group_size", &Affine::GROUPS, 64)?);
        return Ok(Packing::Affine { bits, group });
    };
    let mode = FloatMode::ALL.into_iter().find(|mode| mode.name() == name);
    let mode = mode.ok_or_else(|| settings.unsupported("mode", "affine, mxfp4, mxfp8 or nvfp4"))?;
    one_of("bits", &[mode.bits()], mode.bits())?;
    one_of("group_size", &[mode.group()], mode.group())?;
    Ok(Packing::Microscaled(mode))
}

fn fp8_tile(settings: &Config) -> Result<[usize; 2]> {
    const TILE: &str = "weight_block_size";
    for (key, neutral) in [("fmt", "e4m3"), ("expert_dtype", "fp8")] {
        settings.refuse_unless(key, &neutral.into())?;
    }
    let side = |side: &Value| u16::try_from(side.as_u64()?).ok().filter(|&side| side > 0).map(usize::from);
    let tile = settings.typed(TILE, "two whole numbers from 1 to 65535", |tile| {
        tile.as_array()?.iter().map(side).collect::<Option<Vec<_>>>()?.try_into().ok()
    })?;
    Ok(tile.unwrap_or(if settings.mentions(TILE) { WHOLE_MATRIX } else { [128, 128] }))
}
