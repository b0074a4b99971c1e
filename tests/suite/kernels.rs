//! Kernels as they are shipped: the examples, each with its launch file, and what is said when either is changed.

use std::fs;

use layerdiff::kernels::LaunchFile;
use layerdiff::{Check, Error, Fault, Model, Precision, Suite, TrialResult, Trials, Verdict};
use tempfile::TempDir;

use crate::files::{self, Outcome};

/// A text of the example's source or of its launch file, what it is replaced by, and what is said of that.
type Edit = (&'static str, &'static str, &'static str);

struct Example {
    /// The launch file under `examples/kernels`, or an op and a source in our own convention.
    argument: &'static str,
    source: &'static str,
    backend: &'static str,
    /// Wrong kernels, each with the id of its first cause, or with none if no cause is known.
    wrong: &'static [Edit],
    /// Changes that leave no verdict, each with words of its error.
    unfit: &'static [Edit],
}

const EXAMPLES: [Example; 7] = [
    Example {
        argument: "metal/rms_norm.toml",
        source: "metal/rms_norm.metal",
        backend: "metal-on-host",
        wrong: &[
            ("+ eps", "+ 1e-3f", "norm-eps"),
            ("lane < threads / 32 ? of_simdgroups[lane] : 0.0f", "of_simdgroups[lane]", ""),
        ],
        unfit: &[
            ("\"x\", ", "\"x: f32\", ", "rms_norm.toml:5: argument 1, `x`, points to f16, and `x` is f32"),
            (
                "\"u32: width\", \"f32: eps\"",
                "\"f32: eps\", \"u32: width\"",
                "rms_norm.toml:5: argument 4, `width`, is u32, and is given f32",
            ),
            (
                "\"x\", \"weight\", \"y\"",
                "\"y\", \"weight\", \"x\"",
                "rms_norm.toml:5: argument 1, `x`, points to constants",
            ),
            (
                "\"f32: eps\"",
                "\"f32: eps\", \"u32: 1\"",
                "rms_norm.toml:5: the kernel takes 5 arguments (x, weight, y, width, eps)",
            ),
            ("ceil(width / 128) * 32", "width / 8", "rms_norm.toml:7: 16.5 is no whole number"),
            ("min(1024, ceil(width / 128) * 32)", "2048", "rms_norm.toml:6: "),
            ("rms_norm_{T}", "rmsnorm_{T}", "rms_norm.toml:3: "),
            ("float sum = 0.0f", "float sum = zero", "rms_norm.metal:23:"),
        ],
    },
    Example {
        argument: "metal/attention.toml",
        source: "metal/attention.metal",
        backend: "metal-on-host",
        wrong: &[("group.x / sizes.group", "group.x % (groups.x / sizes.group)", "attention-gqa-modulo")],
        unfit: &[(
            "group, window, f32",
            "group, f32",
            "attention.toml:7: argument 5, `sizes`, is 3 × u32, f32, and is given 2 × u32, f32",
        )],
    },
    Example {
        argument: "cuda/add_norm.toml",
        source: "cuda/add_norm.cu",
        backend: "cuda-on-host",
        wrong: &[
            ("x += blockIdx.x * width", "x += (blockIdx.x + 100000) * width", "crash"),
            ("    __syncthreads();", "", ""),
        ],
        unfit: &[
            ("i32: width", "i64: width", "add_norm.toml:6: argument 4 is i32, and is given i64"),
            ("shared =", "# shared =", "set `shared`"),
            (
                "\"f32: eps\"]",
                "\"f32: 1e-5\"]\nvalues.unused = 'eps'",
                "add_norm.toml:1: the file never uses `eps`",
            ),
        ],
    },
    Example {
        argument: "cuda/matvec_q8_0.toml",
        source: "cuda/matvec_q8_0.cu",
        backend: "cuda-on-host",
        wrong: &[
            ("i < blocks;", "i < min(blocks, 64);", ""),
            ("if (row < rows) ", "", "writes-outside-output"),
        ],
        unfit: &[(
            "\"weight\", \"x: f32\"",
            "\"x: f32\", \"weight\"",
            "matvec_q8_0.toml:8: argument 2 points to f32, and `weight` is packed",
        )],
    },
    Example {
        argument: "wgsl/rope.toml",
        source: "wgsl/rope.wgsl",
        backend: "wgpu",
        wrong: &[(
            "id.y * sizes.x_stride + column]",
            "id.y * 2u * sizes.heads * sizes.pairs + column]",
            "offset-or-stride",
        )],
        unfit: &[
            (
                "\"cos: f32\"",
                "\"cos\"",
                "rope.toml:5: argument 2, `cosines`, points to f32, and `cos` is f16",
            ),
            (
                "\ngrid",
                "\nbuffers.cos = 'f32[tokens, head_dim] = 1'\ngrid",
                "rope.toml:6: rope has `cos` already",
            ),
            ("width / 2", "4e9", "rope.toml:6: a grid of"),
            ("THREADS = 128", "THREAD = 128", "it has no override `THREAD`"),
            ("\ngrid", "\nthreads = [64]\ngrid", "rope.toml:6: the kernel's groups have [128, 1, 1] threads"),
            ("let pair =", "let pair = zero +", "rope.wgsl:25:16: no definition"),
        ],
    },
    Example {
        argument: "rms_norm=rms_norm.wgsl",
        source: "rms_norm.wgsl",
        backend: "wgpu",
        wrong: &[("+ p.factor", "+ 1e-3", "norm-eps"), ("* weight[at(p.b, token, i)]", "", "norm-no-weight")],
        unfit: &[
            ("= group.y;", "= group.y", "rms_norm.wgsl:13:5: expected"),
            ("value * value", "value * i", "rms_norm.wgsl:17:"),
        ],
    },
    Example {
        argument: "rms_norm=rms_norm.cu",
        source: "rms_norm.cu",
        backend: "cuda-on-host",
        wrong: &[("+ p.factor", "+ 1e-3f", "norm-eps")],
        unfit: &[("KERNEL(x, weight)", "__global__ void run(float* y)", "rms_norm.cu:")],
    },
];

pub fn add(trials: &mut Trials) {
    for example in &EXAMPLES {
        // Where there is a GPU for the language, the unchanged example runs on it too.
        let on_gpu = example.backend.strip_suffix("-on-host");
        for name in [example.backend].into_iter().chain(on_gpu) {
            let found = example
                .edited("", "")
                .and_then(|(_folder, file)| Ok(file.backend_on(name)?.open().map(drop)?));
            let test = move || if name == example.backend { example.test() } else { example.passes(name) };
            match found {
                Ok(()) => trials.add(&format!("{name}::kernels::{}", example.argument), test),
                Err(reason) => trials.add_missing(name, &reason.to_string()),
            }
            if name == "cuda-on-host" && example.argument.contains("matvec") && example.is_available() {
                trials.add("cuda-on-host::kernels::evidence", move || example.needs_evidence());
            }
            if name == "metal-on-host" && example.argument.contains("rms_norm") && example.is_available() {
                trials.add("metal-on-host::kernels::in_a_model", move || example.in_a_model());
            }
        }
    }
}

impl Example {
    /// A copy in which `old` has become `new`.
    fn edited(&self, old: &str, new: &str) -> Outcome<(TempDir, LaunchFile)> {
        let (folder, mut is_changed) = (tempfile::tempdir()?, old.is_empty());
        let op = self.argument.split_once('=').map(|(op, _)| op);
        let mut path = folder.path().to_owned();
        for name in [self.source].into_iter().chain(op.is_none().then_some(self.argument)) {
            let text = fs::read_to_string(files::root().join("examples/kernels").join(name))?;
            path = folder.path().join(name.rsplit('/').next().unwrap_or(name));
            fs::write(&path, if is_changed { text.clone() } else { text.replacen(old, new, 1) })?;
            is_changed |= text.contains(old);
        }
        assert!(is_changed, "{} has no {old:?}", self.argument);
        let argument = format!("{}{}", op.map_or(String::new(), |op| format!("{op}=")), path.display());
        Ok((folder, LaunchFile::of_argument(&argument)?))
    }

    fn is_available(&self) -> bool {
        self.edited("", "")
            .is_ok_and(|(_folder, file)| file.backend_on(self.backend).is_ok_and(|each| each.open().is_ok()))
    }

    fn faults(&self, file: &LaunchFile, backend: &str) -> Result<Vec<Fault>, Error> {
        let suite = Suite::default().only(file.trial()).repeats(1).fail_fast();
        let run = suite.run(file.backend_on(backend)?.open()?)?.runs.remove(0);
        assert_eq!(run.verdict, if run.faults.is_empty() { Verdict::Pass } else { Verdict::Fail });
        Ok(run.faults)
    }

    fn passes(&self, backend: &str) -> TrialResult {
        let (_folder, file) = self.edited("", "")?;
        assert!(self.faults(&file, backend)?.is_empty());
        Ok(file.check_all_ran()?)
    }

    fn test(&self) -> TrialResult {
        self.passes(self.backend)?;
        for (old, new, cause) in self.wrong {
            let (_folder, file) = self.edited(old, new)?;
            let faults = self.faults(&file, self.backend)?;
            assert!(
                faults.len() == 1
                    && (cause.is_empty() || faults[0].causes.iter().any(|each| each.id == *cause)),
                "{new}: {faults:?}"
            );
        }
        for (old, new, words) in self.unfit {
            let (_folder, file) = self.edited(old, new)?;
            let error = self.faults(&file, self.backend).expect_err(new).to_string();
            assert!(error.contains(words) && error.lines().count() == 1, "{new}: {error}");
        }
        Ok(())
    }

    /// A launch that never runs, and a kernel that takes only the first token of a run, do not pass.
    fn needs_evidence(&self) -> TrialResult {
        let idle = "[[launch]]\nwhere = 'inputs == 7'\nentry = 'x'\narguments = ['y']\ngroups = [1]\nthreads = [1]\n[[launch]]";
        let (_folder, file) = self.edited("[[launch]]", idle)?;
        assert!(self.faults(&file, self.backend)?.is_empty());
        let error = file.check_all_ran().expect_err("one launch is idle").to_string();
        assert!(error.contains("matvec_q8_0.toml:7: this launch never ran"), "{error}");

        let (_folder, file) = self.edited("buffers.sums", "where = 'start == 0'\nbuffers.sums")?;
        let report =
            Suite::default().only(file.trial()).repeats(1).run(file.backend_on(self.backend)?.open()?)?;
        assert_eq!(report.verdict, Verdict::Inconclusive, "\n{report}");
        Ok(())
    }

    fn in_a_model(&self) -> TrialResult {
        let model = Model::builtin();
        let check = Check::new(&model).schedule(files::steps(&model, "3,1")?).activations(Precision::F16);
        let (_folder, right) = self.edited("", "")?;
        check.run(right.backend_on(self.backend)?.open()?)?.assert_passed();
        let (_folder, wrong) = self.edited("/ float(width)", "/ float(vectors)")?;
        let report = check.run(wrong.backend_on(self.backend)?.open()?)?;
        assert_eq!(report.runs[0].faults[0].tap, "model.layers.0.input_layernorm", "\n{report}");
        assert!(report.runs[0].faults.iter().all(|fault| fault.op == "rms_norm"), "\n{report}");
        Ok(())
    }
}
