//! GPTQ and AWQ, whose modules have `qweight`, `qzeros` and `scales`.

use std::collections::BTreeMap;

use layerdiff_core::{Bytes, Encoding, IntegerLayout, Integers};
use safetensors::Dtype;

use super::ModuleTensors;
use crate::Result;
use crate::checkpoint::CheckpointEntry;
use crate::config::Config;

/// The keys under which one release or another names the layout.
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

#[derive(Clone)]
pub struct Gptq {
    layout: IntegerLayout,
    bits: usize,
    /// `usize::MAX` for one group in each row.
    group: usize,
    /// Whether some modules have other bits or groups, which their shapes then tell.
    has_overrides: bool,
}

impl Gptq {
    pub fn read(settings: &Config) -> Result<Self> {
        let mut layouts = Vec::new();
        for key in FORMAT_KEYS {
            match settings.text(key)?.map(str::to_lowercase).as_deref() {
                None => {}
                Some("gptq") => layouts.push(IntegerLayout::Gptq),
                Some("gptq_v2") => layouts.push(IntegerLayout::GptqV2),
                Some(_) => return Err(settings.unsupported(key, "gptq or gptq_v2")),
            }
        }
        settings.refuse_unless("is_marlin_format", &false.into())?;
        Self::in_layout(layouts.first().copied().unwrap_or(IntegerLayout::Gptq), settings)
    }

    pub fn read_awq(settings: &Config) -> Result<Self> {
        for key in FORMAT_KEYS.into_iter().chain(["version"]) {
            if settings.text(key)?.is_some_and(|format| !format.eq_ignore_ascii_case("gemm")) {
                return Err(settings.unsupported(key, "gemm"));
            }
        }
        if settings.text("backend")? == Some("llm-awq") {
            return Err(settings.unsupported("backend", "autoawq"));
        }
        Self::in_layout(IntegerLayout::Awq, settings)
    }

    fn in_layout(layout: IntegerLayout, settings: &Config) -> Result<Self> {
        settings.refuse_unless("pack_dtype", &"int32".into())?;
        ["adapter", "rotation"].into_iter().try_for_each(|key| settings.refuse_unless(key, &false.into()))?;
        let bits = settings.required("bits", Config::size)?;
        if !layout.bits().contains(&bits) {
            return Err(settings.unsupported("bits", &format!("one of {:?}", layout.bits())));
        }
        let group =
            settings.typed("group_size", "-1 or a positive whole number", |size| match size.as_i64()? {
                -1 => Some(usize::MAX),
                size => usize::try_from(size).ok().filter(|&size| size > 0),
            })?;
        let has_overrides = ["dynamic", "extra_config"].iter().any(|key| settings.value(key).is_some());
        Ok(Self { layout, bits, group: group.unwrap_or(128), has_overrides })
    }

    pub fn shape(&self, module: &ModuleTensors) -> Option<Vec<usize>> {
        let (&[_, rows], &[lines, _]) = (module.shape_of("scales")?, &module.codes.tensor.shape[..]) else {
            return None;
        };
        let columns = match module.shape_of("g_idx") {
            Some(&[columns]) => columns,
            _ if self.layout == IntegerLayout::Awq => lines,
            _ => lines.checked_mul(32)? / self.bits_of(module, rows),
        };
        Some(vec![rows, columns])
    }

    pub fn encoding(
        &self,
        module: &mut ModuleTensors,
        shape @ [rows, columns]: [usize; 2],
    ) -> Result<Encoding> {
        let group = match module.shape_of("scales") {
            Some(&[groups @ (1..), _]) if self.has_overrides && columns.div_ceil(self.group) != groups => {
                columns.div_ceil(groups).next_power_of_two()
            }
            _ => self.group,
        };
        let empty = Integers::empty(self.layout, self.bits_of(module, rows), group, shape);
        let [codes, zero_points, scales] = empty.shapes();
        let codes = module.codes.bytes_of_type(Dtype::I32, &codes)?;
        let (precision, scales) = module.take("scales")?.floats(&scales)?;
        let zero_points = Some(module.take("qzeros")?.bytes_of_type(Dtype::I32, &zero_points)?);
        let group_indices = group_indices(module.optional("g_idx"), &empty)?;
        Ok(Encoding::Integers(Integers { codes, zero_points, scales, precision, group_indices, ..empty }))
    }

    /// The config's bits, unless the module may have its own and its zero points show that it does.
    fn bits_of(&self, module: &ModuleTensors, rows: usize) -> usize {
        let words = module.shape_of("qzeros").and_then(<[_]>::last).filter(|_| self.has_overrides);
        let fits = |bits: &usize| words == Some(&rows.saturating_mul(*bits).div_ceil(32));
        [self.bits].iter().chain(self.layout.bits()).copied().find(fits).unwrap_or(self.bits)
    }
}

/// The group of each column, unless those are the consecutive groups of `integers`.
pub fn group_indices(entry: Option<CheckpointEntry>, integers: &Integers) -> Result<Option<Bytes>> {
    let Some(entry) = entry else { return Ok(None) };
    let bytes = entry.bytes_of_type(Dtype::I32, &[integers.columns])?;
    let indices = || bytes.as_chunks().0.iter().map(|&index| i32::from_le_bytes(index));
    let is_in_order =
        indices().enumerate().all(|(column, index)| usize::try_from(index) == Ok(column / integers.group));
    // compressed-tensors marks indices that were never set with −1.
    let is_unset = indices().all(|index| index == -1);
    Ok((!is_in_order && !is_unset).then_some(bytes))
}

/// AWQ wraps some activation functions in a module that divides their results by its `scales`.
pub fn refuse_scaled_activations(entries: &BTreeMap<String, CheckpointEntry>) -> Result<()> {
    let is_alone = |name: &String| {
        name.strip_suffix(".scales").is_some_and(|module| !entries.contains_key(&format!("{module}.weight")))
    };
    let problem =
        "belongs to no weight, and scaled activation functions are not supported; use another quantization";
    entries.iter().find(|(name, _)| is_alone(name)).map_or(Ok(()), |(_, entry)| Err(entry.error(problem)))
}
