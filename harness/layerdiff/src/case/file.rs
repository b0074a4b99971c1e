//! A case as one safetensors file. docs/cases.md has the format.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use layerdiff_core::{FieldSource, Op, Schedule, Stage, Step};
use layerdiff_model::TensorFile;
use layerdiff_trace::{Dtype, TensorWriter};
use ndarray::{ArcArray2, Array2, s};

use super::fields::{FieldReader, FieldWriter};
use super::{Case, SavedFault};
use crate::Error;

pub(crate) const EXTENSION: &str = "case";
const VERSION_KEY: &str = "layerdiff_case";
const VERSION: u32 = 1;
const CHECKSUM_KEY: &str = "checksum";
const OUTPUT: &str = "output";

impl Case {
    /// Reads a saved case, and refuses one that is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        let file = TensorFile::open(&path)?;
        match file.metadata.get(VERSION_KEY) {
            None => Err(Error::NotACase(path)),
            Some(version) if *version != VERSION.to_string() => {
                Err(Error::NewerCase { path, version: version.clone() })
            }
            Some(_) => read(&file).map_err(|problem| Error::DamagedCase { path, problem }),
        }
    }

    /// Writes the case into `folder`, under a name made of its own and its checksum.
    ///
    /// So two cases never share a name, and an output that was made for one cannot be taken for another's.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let (folder, mut file) = (folder.as_ref(), self.fields());
        let sum = checksum(&file);
        let path = folder.join(self.name_with(&sum));
        file.metadata.insert(CHECKSUM_KEY.to_owned(), sum);

        std::fs::create_dir_all(folder).map_err(|cause| Error::Io { path: folder.to_owned(), cause })?;
        let is_case = |file: &TensorFile| file.metadata.contains_key(VERSION_KEY);
        if path.symlink_metadata().is_ok() && !TensorFile::open(&path).is_ok_and(|file| is_case(&file)) {
            return Err(Error::InTheWay(path));
        }
        // Widest first, so that a program can use each tensor where it lies.
        let mut tensors = Vec::from_iter(&file.tensors);
        tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bitsize()));
        let header = tensors.iter().map(|&(name, tensor)| (name.clone(), tensor.dtype, tensor.shape.clone()));
        let metadata = file.metadata.clone().into_iter().collect();
        let mut writer = TensorWriter::create(&path, metadata, header.collect(), is_case)?;
        tensors.iter().try_for_each(|(_, tensor)| writer.write(&tensor.bytes))?;
        writer.finish()?;
        Ok(path)
    }

    /// Reads the output for this case that another program has written to `path`.
    pub(crate) fn read_output(&self, path: &Path) -> Result<ArcArray2<f32>, Error> {
        let file = TensorFile::open(path)?;
        let output = output_of(self, &FieldReader { file: &file, prefix: String::new() });
        output.map_err(|problem| Error::UnfitOutput { path: path.to_owned(), problem })
    }

    /// Whether `path` has the name that [`Case::save`] gives this.
    pub(crate) fn is_saved_as(&self, path: &Path) -> bool {
        path.ends_with(self.name_with(&checksum(&self.fields())))
    }

    fn name_with(&self, checksum: &str) -> String {
        let words = self.name.split(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c));
        let mut stem = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        stem.truncate(100);
        format!("{}-{}-{}.{EXTENSION}", stem.trim_start_matches('.'), self.precision, &checksum[..10])
    }

    /// About how long its file is.
    pub(super) fn bytes(&self) -> usize {
        self.fields().tensors.values().map(|tensor| tensor.bytes.len()).sum()
    }

    fn fields(&self) -> TensorFile {
        let mut file = TensorFile { tensors: BTreeMap::new(), metadata: BTreeMap::new() };
        let mut out = FieldWriter { file: &mut file, prefix: String::new() };
        out.set(VERSION_KEY, VERSION);
        out.set("name", &self.name);
        out.set("op", self.op_name());
        out.set("precision", self.precision);
        out.set("allow", self.allow.names().join(","));
        out.set("cached", self.cached);
        let steps = &self.schedule.steps;
        out.indices("tokens", steps.iter().flat_map(|step| &step.tokens).map(|&token| token as usize));
        out.indices("positions", steps.iter().flat_map(Step::positions));
        out.indices("steps", steps.iter().map(|step| step.tokens.len()));
        if self.judged[self.cached..].contains(&false) {
            let judged = Vec::from_iter(self.judged.iter().map(|&is_judged| u8::from(is_judged)));
            out.tensor("judged", Dtype::U8, &[judged.len()], judged);
        }
        for (index, input) in self.inputs.iter().enumerate() {
            out.activations(&format!("input.{index}"), input);
        }
        match &self.stages[..] {
            [only] => out.op(&only.op),
            stages => {
                for (index, Stage { op, inputs }) in stages.iter().enumerate() {
                    let mut out = out.within(&format!("stage.{index}"));
                    out.set("inputs", Vec::from_iter(inputs.iter().map(usize::to_string)).join(","));
                    out.op(op);
                }
            }
        }
        if let Some(fault) = &self.fault {
            out.set("engine", &fault.engine);
            out.set("problem", &fault.problem);
        }
        if let Some(output) = self.saved_output() {
            out.activations(OUTPUT, &output.slice(s![self.cached.., ..]).to_shared());
        }
        file
    }
}

/// FNV-1a over every field but itself. It shows damage, and proves nothing more.
fn checksum(file: &TensorFile) -> String {
    let mut sum = 0xCBF2_9CE4_8422_2325_u64;
    let mix = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    let mut add = |bytes: &[u8]| sum = bytes.iter().chain(&[0]).fold(sum, mix);
    for (key, value) in file.metadata.iter().filter(|(key, _)| *key != CHECKSUM_KEY) {
        add(key.as_bytes());
        add(value.as_bytes());
    }
    for (name, tensor) in &file.tensors {
        add(format!("{name} {} {:?}", tensor.dtype, tensor.shape).as_bytes());
        add(&tensor.bytes);
    }
    format!("{sum:016x}")
}

fn read(file: &TensorFile) -> Result<Case, String> {
    if file.metadata.get(CHECKSUM_KEY).is_some_and(|sum| *sum != checksum(file)) {
        return Err("its checksum does not match".to_owned());
    }
    let from = FieldReader { file, prefix: String::new() };
    let names = (0..).map(|index| format!("input.{index}")).take_while(|name| from.shape(name).is_some());
    let inputs = names.map(|name| from.activations(&name)).collect::<Result<Vec<_>, _>>()?;
    let op_names: String = from.get("op")?;
    let op_names = Vec::from_iter(op_names.split('+'));
    let stage = |(index, name): (usize, &&str)| {
        if op_names.len() == 1 {
            return Ok(Stage { op: Op::from_fields(name, &from)?, inputs: (0..inputs.len()).collect() });
        }
        let from = from.within(&format!("stage.{index}"));
        Ok(Stage { op: Op::from_fields(name, &from)?, inputs: from.list("inputs")? })
    };
    let stages = op_names.iter().enumerate().map(stage).collect::<Result<_, String>>()?;
    let (schedule, cached) =
        (read_schedule(&from)?, <dyn FieldSource>::optional(&from, "cached")?.unwrap_or(0));
    let judged = match from.tensor("judged") {
        Ok(rows) => rows.bytes.iter().map(|&byte| byte != 0).collect(),
        Err(_) => (0..schedule.rows()).map(|row| row >= cached).collect(),
    };
    let (precision, allow) = (from.get("precision")?, from.list("allow")?.into_iter().collect());
    let name = from.get("name")?;
    let mut case = Case { name, stages, schedule, inputs, precision, allow, cached, judged, fault: None };
    case.validate()?;
    if let Some(engine) = from.text("engine") {
        let output = from.shape(OUTPUT).map(|_| output_of(&case, &from)).transpose()?;
        case.fault = Some(SavedFault { engine, problem: from.get("problem")?, output });
    }
    Ok(case)
}

fn read_schedule(from: &FieldReader) -> Result<Schedule, String> {
    let (tokens, positions) = (from.indices("tokens")?, from.indices("positions")?);
    let (mut steps, mut tokens, mut positions) = (Vec::new(), &tokens[..], &positions[..]);
    for &width in from.indices("steps")?.iter() {
        let (Some(ids), Some(own @ &[start, ..])) = (tokens.split_off(..width), positions.split_off(..width))
        else {
            return Err(from.invalid("steps"));
        };
        let step = Step { tokens: ids.iter().map(|&id| id as u32).collect(), start };
        let is_consecutive = step.positions().eq(own.iter().copied());
        steps.push(is_consecutive.then_some(step).ok_or_else(|| from.invalid("positions"))?);
    }
    if tokens.is_empty() { Ok(Schedule { steps }) } else { Err(from.invalid("steps")) }
}

/// The tensor `output`, with rows of zeros in front for the cached ones.
fn output_of(case: &Case, from: &FieldReader) -> Result<ArcArray2<f32>, String> {
    let (rows, width) = (case.schedule.rows(), case.width());
    let (shape, expected) = (&from.tensor(OUTPUT)?.shape, [rows - case.cached, width]);
    if *shape != expected {
        return Err(format!("its {OUTPUT} has shape {shape:?}, not {expected:?}"));
    }
    let mut all = Array2::zeros((rows, width));
    all.slice_mut(s![case.cached.., ..]).assign(&from.activations(OUTPUT)?);
    Ok(all.into_shared())
}
