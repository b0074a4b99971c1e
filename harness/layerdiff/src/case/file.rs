//! A case as one safetensors file. docs/cases.md has the format.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use layerdiff_core::{Bytes, FieldSource, Op, Place, RowOptions, Schedule, Stage, Step};
use layerdiff_model::{TensorFile, map_file};
use layerdiff_report::CaseFile;
use layerdiff_trace::{Dtype, TensorWriter};
use ndarray::{ArcArray2, Array2, s};

use super::fields::{FieldReader, FieldWriter};
use super::{Case, SavedFault};
use crate::Error;

pub(crate) const EXTENSION: &str = "case";
const VERSION_KEY: &str = "layerdiff_case";
/// The newest version, which adds `places`. A case that needs none is written as version 1.
const VERSION: u32 = 2;
/// The numbers in `places` for each row.
const PLACE_NUMBERS: usize = 8;
const CHECKSUM_KEY: &str = "checksum";
const OUTPUT: &str = "output";

impl Case {
    /// Reads a saved case, or the one in a report's HTML page, and refuses one that is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        let file = match map_file(&path).ok().filter(|contents| CaseFile::is_page(contents)) {
            Some(page) => in_page(&page, &path)?,
            None => TensorFile::open(&path)?,
        };
        match file.metadata.get(VERSION_KEY) {
            None => Err(Error::NotACase(path)),
            Some(version) if !version.parse().is_ok_and(|version: u32| (1..=VERSION).contains(&version)) => {
                Err(Error::NewerCase { path, version: version.clone() })
            }
            Some(_) => match unknown_op(&file) {
                Some(op) => Err(Error::UnknownOp { path, op: op.to_owned() }),
                None => read(&file).map_err(|problem| Error::DamagedCase { path, problem }),
            },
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
        let has_places = self.schedule.has_several_sequences() || self.schedule.has_options();
        out.set(VERSION_KEY, if has_places { VERSION } else { 1 });
        if has_places {
            out.indices("places", self.schedule.places().flat_map(numbers_of));
        }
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

/// The file that the `page` at `path` holds.
fn in_page(page: &[u8], path: &Path) -> Result<TensorFile, Error> {
    let damaged =
        |problem: &dyn ToString| Error::DamagedCase { path: path.to_owned(), problem: problem.to_string() };
    let bytes = CaseFile::bytes_in(page).ok_or_else(|| Error::NoCaseInPage(path.to_owned()))?;
    let bytes = Bytes::from(bytes.map_err(|problem| damaged(&problem))?);
    TensorFile::from_bytes(&bytes).map_err(|cause| damaged(&cause))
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

fn fails_checksum(file: &TensorFile) -> bool {
    file.metadata.get(CHECKSUM_KEY).is_some_and(|sum| *sum != checksum(file))
}

/// The first op of an undamaged file that this version does not have.
fn unknown_op(file: &TensorFile) -> Option<&str> {
    let is_unknown = |name: &&str| !name.is_empty() && Op::names().all(|known| known != *name);
    file.metadata.get("op")?.split('+').find(is_unknown).filter(|_| !fails_checksum(file))
}

fn read(file: &TensorFile) -> Result<Case, String> {
    if fails_checksum(file) {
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
        let is_consecutive = (start..).take(width).eq(own.iter().copied());
        (is_consecutive || from.shape("places").is_some())
            .then_some(())
            .ok_or_else(|| from.invalid("positions"))?;
        steps.push((start, Vec::from_iter(ids.iter().map(|&id| id as u32))));
    }
    tokens.is_empty().then_some(()).ok_or_else(|| from.invalid("steps"))?;
    let mut schedule = Schedule::starting_at(steps);
    if from.shape("places").is_some() {
        let (positions, numbers) = (from.indices("positions")?, from.indices("places")?);
        let all = positions
            .iter()
            .zip(numbers.as_chunks().0)
            .map(|(&position, numbers)| place_of(position, numbers));
        let all = Vec::from_iter(all);
        let follows = |(row, place): (usize, &Place)| {
            let parent = row.checked_sub(place.to_parent);
            place.to_parent == 0 || parent.is_some_and(|parent| all[parent].position + 1 == place.position)
        };
        (all.len() == schedule.rows() && all.iter().enumerate().all(follows))
            .then_some(())
            .ok_or_else(|| from.invalid("places"))?;
        schedule
            .steps
            .iter_mut()
            .flat_map(|step| &mut step.places)
            .zip(all)
            .for_each(|(place, own)| *place = own);
    }
    Ok(schedule)
}

fn numbers_of(&Place { to_parent, options, .. }: &Place) -> [usize; PLACE_NUMBERS] {
    let RowOptions { is_given, image_cell, rope_offset, ignores_window } = options;
    let [frame, row, column] = image_cell.unwrap_or_default().map(|index| index as usize);
    [
        to_parent,
        is_given.into(),
        image_cell.is_some().into(),
        frame,
        row,
        column,
        rope_offset as usize,
        ignores_window.into(),
    ]
}

fn place_of(position: usize, numbers: &[usize; PLACE_NUMBERS]) -> Place {
    let [_, given, is_image, frame, row, column, rope_offset, ignores_window] =
        numbers.map(|number| number as u32);
    let image_cell = (is_image > 0).then_some([frame, row, column]);
    let options =
        RowOptions { is_given: given > 0, image_cell, rope_offset, ignores_window: ignores_window > 0 };
    Place { position, to_parent: numbers[0], options }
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
