//! Feeds any bytes to a parser, and whatever it accepts to the commands that read it.
//!
//! Each function says whether its input was accepted. `cargo fuzz` and a seeded test of the program both call them.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use layerdiff::protocol::{ProtocolError, read_hello, read_reply};
use layerdiff::show::{Overview, TapLayout, TapView};
use layerdiff::{
    Case, Check, Cpu, Diff, Import, Model, Schedule, StepWidths, Suite, Summary, Tokens, Trace, Verify,
    WeightsReport,
};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::tempdir;

/// The input is a header. It is tried alone, and with room for the tensors of any fixture behind it.
pub fn gguf(input: &[u8]) -> bool {
    gguf_and(input, |_| ())
}

/// As [`gguf`], and calls `more` on a model that opens.
pub fn gguf_and(input: &[u8], more: impl Fn(&Model)) -> bool {
    let folder = tempdir().unwrap();
    let [bare, filled] = [0, 128 << 10].map(|room| {
        let path = folder.path().join(format!("{room}.gguf"));
        fs::write(&path, [input, &vec![0x21; room]].concat()).unwrap();
        path.to_str().unwrap().to_owned()
    });
    let _ = WeightsReport::audit(&bare, &|_, _| ()).map(|report| report.to_string());
    let _ = Trace::open(bare.as_ref());
    let Ok(model) = Model::open(&filled) else { return false };
    let _ = Check::new(&model).schedule(Schedule::consecutive([&[0, 0][..]])).run(Cpu);
    more(&model);
    true
}

/// A line of the input is `#KEY VALUE` for metadata, or `KEY TYPE SHAPE VALUES` for a tensor, whose values repeat.
/// Bytes changed in a real file would seldom get past the checks of the safetensors crate.
pub fn trace(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let metadata = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    let tensors = std::collections::BTreeMap::from_iter(text.lines().filter_map(tensor));
    let views = tensors.iter().filter_map(|(key, (dtype, shape, bytes))| {
        Some((key, TensorView::new(*dtype, shape.clone(), bytes).ok()?))
    });
    let folder = tempdir().unwrap();
    let path = folder.path().join("trace.safetensors");
    safetensors::serialize_to_file(views, Some(metadata), &path).is_ok() && examine(&path, &Import::default())
}

type Tensor = (Dtype, Vec<usize>, Vec<u8>);

fn tensor(line: &str) -> Option<(&str, Tensor)> {
    const TYPES: [Dtype; 9] = [
        Dtype::F32,
        Dtype::F16,
        Dtype::BF16,
        Dtype::F64,
        Dtype::I64,
        Dtype::U64,
        Dtype::I32,
        Dtype::U32,
        Dtype::U8,
    ];
    let mut words = line.split(' ');
    let (key, kind, shape) = (words.next()?, words.next()?, words.next()?);
    let dtype = TYPES.into_iter().find(|dtype| dtype.to_string() == kind)?;
    let shape: Vec<usize> =
        shape.split_terminator(',').map(|length| length.parse().ok()).collect::<Option<_>>()?;
    let count = shape
        .iter()
        .try_fold(1_usize, |count, &length| count.checked_mul(length))
        .filter(|&count| count <= 1 << 13)?;
    let values: Vec<f64> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let bytes = values.iter().cycle().take(count).flat_map(|&value| {
        let bits = match dtype {
            Dtype::F64 => value.to_bits(),
            Dtype::F32 => (value as f32).to_bits().into(),
            Dtype::F16 | Dtype::BF16 => ((value as f32).to_bits() >> 16).into(),
            _ => (value as i64).cast_unsigned(),
        };
        bits.to_le_bytes().into_iter().take(dtype.bitsize() / 8)
    });
    Some((key, (dtype, shape, bytes.collect())))
}

/// The input is a folder's files, each after a line `==> NAME`. The one named `options` holds the user's.
pub fn dump(input: &[u8]) -> bool {
    const MARK: &[u8] = b"\n==> ";
    let (folder, input) = (tempdir().unwrap(), [b"\n", input].concat());
    let starts = (0..input.len()).filter(|&at| input[at..].starts_with(MARK)).take(8);
    let bounds = Vec::from_iter(starts.chain([input.len()]));
    let (mut options, mut first) = (Import::default(), None);
    for part in bounds.windows(2).map(|bounds| &input[bounds[0] + MARK.len()..bounds[1]]) {
        let mut halves = part.splitn(2, |&byte| byte == b'\n');
        let (name, contents) =
            (String::from_utf8_lossy(halves.next().unwrap_or_default()), halves.next().unwrap_or_default());
        if name == "options" {
            options = import(&String::from_utf8_lossy(contents));
            continue;
        }
        // No name may lead out of the folder.
        let is_plain = |part: &&str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
        };
        let path = name
            .split('/')
            .filter(is_plain)
            .take(3)
            .fold(folder.path().join("run"), |path, part| path.join(part));
        if path.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok())
            && fs::write(&path, contents).is_ok()
        {
            first.get_or_insert(path);
        }
    }
    first.is_some_and(|first| examine(&first, &options) | examine(&folder.path().join("run"), &options))
}

fn import(text: &str) -> Import {
    let option = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
    Import {
        tokens: option("--tokens ").and_then(|list| list.parse().ok()).map(|Tokens(ids)| ids),
        steps: option("--steps ").and_then(|list| list.parse().ok()).map(|StepWidths(widths)| widths),
        map: option("--map ").and_then(|map| map.parse().ok()).into_iter().collect(),
        head_dim: option("--head-dim ").and_then(|size| size.parse().ok()),
    }
}

/// `show`, `diff` and `verify`.
fn examine(path: &Path, options: &Import) -> bool {
    static MODEL: LazyLock<Model> = LazyLock::new(Model::builtin);
    let Ok(trace) = Trace::import(path, options) else { return false };
    let _ = Overview::new(&trace, None).map(|overview| overview.to_string());
    for ((tap, _), layout) in trace.all_taps().zip([TapLayout::Statistics, TapLayout::Llama].repeat(2)) {
        let _ = TapView::new(&trace, tap, None, layout).map(|view| view.to_string());
    }
    let _ = Diff::new(&trace).run(&trace).map(|report| (report.to_string(), Summary::from(&report).html()));
    // A long run is no mistake, and judging it takes long.
    if trace.schedule().rows() <= 8 {
        let _ =
            Verify::new(&MODEL).run(&trace).map(|report| (report.to_string(), Summary::from(&report).html()));
    }
    true
}

/// The input is a graph file for a checkpoint of a few tiny tensors.
pub fn graph(input: &[u8]) -> bool {
    const TENSORS: &str = "table.weight BF16 8,4 1 -2 0.5\nsquare.weight F32 4,4 0.5 1 -1\nwide.weight F16 4,8 1 2 -1\n\
                           stack F32 2,4,4 1 0.5 -2\nexperts.0.weight F32 4,4 1 2 3\nexperts.1.weight BF16 4,4 -1 2 1\n\
                           norm.weight F32 4 1 0.5\nconv F32 4,1,2 1 0.5 2";
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let tensors = Vec::from_iter(TENSORS.lines().filter_map(tensor));
    let views = tensors
        .iter()
        .map(|(key, (dtype, shape, bytes))| (key, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &path("model.safetensors")).unwrap();
    fs::write(path("config.json"), r#"{"model_type": "tiny", "eps": 1e-5}"#).unwrap();
    fs::write(path("graph"), input).unwrap();
    let opened = Model::with_graph(folder.path().to_str().unwrap(), path("graph"));
    let Ok(model) = opened.inspect_err(|error| assert!(!error.to_string().contains('\n'))) else {
        return false;
    };
    // A large graph is no mistake, and running it takes long.
    let sizes = model.graph().nodes.iter().flat_map(|node| [vec![node.width], node.op.state_lengths(1)]);
    if sizes.flatten().sum::<usize>() < 1 << 12 {
        let check = Check::new(&model).schedule(Schedule::consecutive([&[0, 1, 0][..], &[1]]));
        let _ = check.run(Cpu).map(|report| report.to_string());
        if check.record(Cpu, &path("trace")).is_ok() {
            let trace = Trace::open(&path("trace"));
            let _ = trace.map(|trace| Verify::new(&model).run(&trace).map(|report| report.to_string()));
        }
    }
    true
}

/// The input is a report's page, or else a saved case.
pub fn page(input: &[u8]) -> bool {
    let folder = tempdir().unwrap();
    let path = folder.path().join("page.html");
    fs::write(&path, input).unwrap();
    let Ok(case) = Case::open(&path) else { return false };
    let _ = Suite::default().replay_all(&case, &[]).map(|report| Summary::from(&report).html());
    true
}

/// The input is all that an engine prints.
pub fn protocol(mut input: &[u8]) -> bool {
    let mut read_all = || {
        read_hello(&mut input)?;
        while !input.is_empty() {
            let taps = read_reply(&mut input)?.taps;
            assert!(taps.iter().all(|tap| tap.rows() > 0 && tap.values().len() % tap.rows() == 0));
        }
        Ok(())
    };
    read_all()
        .inspect_err(|error: &ProtocolError| assert!(!error.to_string().contains(char::is_control)))
        .is_ok()
}
