//! A user's kernel file in place of ours.

use layerdiff::kernels::{KernelFile, choose_backends};
use layerdiff::{Candidate, Check, Error, Model, Suite, TrialResult, Trials, Verdict};

use crate::files::{self, Outcome};

/// A text of the example, what it is replaced by, and what is said of that.
type Edit = (&'static str, &'static str, &'static str);

struct Language {
    backend: &'static str,
    extension: &'static str,
    /// Takes the place of `add` alone, and writes one value.
    wrong_add: &'static str,
    wrong: [Edit; 2],
    broken: &'static [Edit],
}

const LANGUAGES: [Language; 2] = [
    Language {
        backend: "wgpu",
        extension: "wgsl",
        wrong_add: "@compute @workgroup_size(THREADS) fn main() { y[at(p.y, 0u, 0u)] = 1.0; }",
        wrong: [("+ p.factor", "+ 1e-3", "norm-eps"), ("* weight[at(p.b, token, i)]", "", "norm-no-weight")],
        broken: &[
            ("= group.y;", "= group.y", "mine.wgsl:13:5: expected"),
            ("sums[thread] = 0.0", "sums[thread] = zero", "mine.wgsl:14:20: no definition"),
            ("value * value", "value * i", "mine.wgsl:17:"),
            ("@binding(3)", "@binding(4)", "mine.wgsl:6:"),
            ("@group(0) @binding(2)", "@group(1) @binding(2)", "mine.wgsl:5:"),
            ("var<storage> x", "var<storage, read_write> x", "mine.wgsl:5:"),
            ("@workgroup_size(128)", "@workgroup_size(1024)", "mine.wgsl:1:"),
        ],
    },
    Language {
        backend: "cuda-on-host",
        extension: "cu",
        wrong_add: "KERNEL(a, b) { y[p.y.at(0, 0)] = 1.0f; }",
        wrong: [("+ p.factor", "+ 1e-3f", "norm-eps"), ("* weight[p.b.at(token, i)]", "", "norm-no-weight")],
        broken: &[
            ("float sum = 0.0f", "float sum = zero", "mine.cu:9:"),
            ("KERNEL(x, weight)", "__global__ void run(float* y)", "mine.cu:5:"),
        ],
    },
];

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for language in &LANGUAGES {
        let own = backends.iter().find(|candidate| candidate.name == language.backend);
        trials.for_each(&Vec::from_iter(own.cloned()), "kernel_files", |_| language.test());
    }
}

impl Language {
    fn with(&self, name: &str, text: &str) -> Result<(Candidate, [KernelFile; 1]), Error> {
        let kernels = [KernelFile {
            name: name.to_owned(),
            path: format!("mine.{}", self.extension),
            text: text.to_owned(),
        }];
        // SAFETY: each of these kernels stays inside its buffers.
        Ok((unsafe { choose_backends(&[self.backend.to_owned()], &kernels) }?.remove(0), kernels))
    }

    fn causes(&self, text: &str) -> Outcome<Vec<String>> {
        let (backend, kernels) = self.with("rms_norm", text)?;
        let run = Suite::default().reaching(&kernels).fail_fast().run(backend.open()?)?.runs.remove(0);
        // The delta rule gives its queries and keys unit length with this kernel, and a fault ends the run before it.
        let expected = if run.faults.is_empty() { (3, true) } else { (1, false) };
        assert_eq!((run.trials.len(), run.verdict == Verdict::Pass), expected);
        Ok(run.faults.into_iter().map(|fault| fault.causes[0].id.clone()).collect())
    }

    fn test(&self) -> TrialResult {
        let example = std::fs::read_to_string(
            files::root().join(format!("examples/kernels/rms_norm.{}", self.extension)),
        )?;
        assert_eq!(self.causes(&example)?, [""; 0]);
        for (old, new, cause) in self.wrong {
            assert_eq!(self.causes(&example.replace(old, new))?, [cause]);
        }
        for (old, new, words) in self.broken {
            let error = self.causes(&example.replace(old, new)).expect_err(new).to_string();
            assert!(error.starts_with(words) && error.lines().count() == 1, "{new}: {error}");
        }

        let model = Model::builtin();
        let check = Check::new(&model).schedule(files::steps(&model, "3")?);
        let report = check.run(self.with("add", self.wrong_add)?.0.open()?)?;
        assert_eq!(
            Vec::from_iter(report.runs[0].faults.iter().map(|fault| &*fault.op)),
            ["add"],
            "\n{report}"
        );
        Ok(())
    }
}
