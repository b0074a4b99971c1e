//! A backend whose kernel is a function in the Python process that started this one.
//!
//! Python only holds buffers and calls the function. Cases, layouts, judging and shrinking are the op suite's own. The
//! other side is `layerdiff/_ops/session.py` in the Python package.

mod pipes;

use std::io::{BufRead, Write};
use std::rc::Rc;

use layerdiff_core::{Backend, BackendError, Call, Description, Field, Layout, Op, Precision, Stage};
use layerdiff_model::{StoredTensor, TensorFile, dtype_of};
use serde::Deserialize;
use serde_json::{Value, json};

use self::pipes::{Pipes, broken};
use crate::case::fields::{FieldReader, FieldWriter, no_fields};
use crate::case::{CHANGES_INPUT, WRITES_OUTSIDE};
use crate::{Error, SuiteReport};

/// The key of a buffer's values in a message.
const VALUES: &str = "values";
/// Stands for the path of a saved case in the line that reproduces it.
const CASE: &str = "<case>";

/// A function in Python, as `layerdiff.check_op` and `layerdiff.check_formula` offer it.
pub struct PythonFunction {
    pipes: Pipes,
    greeting: Greeting,
    handles: Vec<Handle>,
}

/// The number under which Python keeps a buffer or a kernel. It is used again once the holder has dropped it.
pub struct Handle(Rc<usize>);

/// The first message, which says what is tested.
#[derive(Deserialize)]
struct Greeting {
    name: String,
    device: String,
    is_gpu: Option<bool>,
    /// The line of Python that runs a saved case.
    reproduce: String,
    formula: Option<FormulaInfo>,
}

/// A plain torch function that defines an op which layerdiff does not have.
#[derive(Clone, Deserialize)]
pub(crate) struct FormulaInfo {
    pub name: String,
    /// The names of the sizes that vary from case to case, besides the number of tokens.
    pub sizes: Vec<String>,
}

/// A formula at some sizes, with weights that Python has drawn.
pub(crate) struct Captured {
    pub stages: Vec<Stage>,
    /// Of its inputs.
    pub widths: Vec<usize>,
    /// The function under test.
    pub kernel: Handle,
    /// The formula itself, in f32.
    pub formula: Handle,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Done,
    Declined,
    Raised(String),
    WrongResult(String),
    ChangedWeight(String),
    WroteFarOutside(String),
}

impl PythonFunction {
    /// Waits for Python to say what it offers.
    pub fn connect(input: impl BufRead + 'static, output: impl Write + 'static) -> Result<Self, Error> {
        let mut pipes = Pipes::new(input, output);
        let unavailable =
            |cause: BackendError| Error::Unavailable { backend: "Python".into(), reason: cause.to_string() };
        Ok(Self { greeting: pipes.receive().map_err(unavailable)?.0, pipes, handles: Vec::new() })
    }

    /// Whether it is held against a formula, with [`Suite::run_formula`](crate::Suite::run_formula).
    pub fn has_formula(&self) -> bool {
        self.greeting.formula.is_some()
    }

    /// `report`, in which each saved case is reproduced by a line of Python.
    pub fn with_python_lines(&self, mut report: SuiteReport) -> SuiteReport {
        for fault in report.runs.iter_mut().flat_map(|run| &mut run.faults) {
            // A JSON string is a Python string too.
            let line = |path| self.greeting.reproduce.replace(CASE, &json!(path).to_string());
            fault.reproduce = fault.case.as_ref().map(line);
        }
        report
    }

    pub(crate) fn formula(&self) -> Option<&FormulaInfo> {
        self.greeting.formula.as_ref()
    }

    /// Has Python draw the formula's weights from `seed`, and read its graph.
    pub(crate) fn capture(
        &mut self,
        sizes: &[usize],
        precision: Precision,
        seed: usize,
    ) -> Result<Captured, BackendError> {
        let (kernel, formula) = (self.handle(), self.handle());
        let request = json!({
            "do": "capture", "kernel": *kernel.0, "formula": *formula.0,
            "sizes": sizes, "type": dtype_of(precision), "seed": seed,
        });
        let file = self.ask(request, &no_fields())?;
        let from = FieldReader { file: &file, prefix: String::new() };
        let stage = |(index, name): (usize, &String)| -> Result<_, String> {
            let from = from.within(&format!("stage.{index}"));
            Ok(Stage { op: Op::from_fields(name, &from)?, inputs: from.list("inputs")? })
        };
        let names: Vec<String> = from.list("ops").map_err(broken)?;
        let stages = names.iter().enumerate().map(stage).collect::<Result<_, _>>().map_err(broken)?;
        Ok(Captured { stages, widths: from.list("widths").map_err(broken)?, kernel, formula })
    }

    fn handle(&mut self) -> Handle {
        let free = self.handles.iter().position(|handle| Rc::strong_count(&handle.0) == 1);
        let index = free.unwrap_or_else(|| {
            self.handles.push(Handle(Rc::new(self.handles.len())));
            self.handles.len() - 1
        });
        Handle(self.handles[index].0.clone())
    }

    fn ask(&mut self, request: Value, fields: &TensorFile) -> Result<TensorFile, BackendError> {
        self.pipes.send(request, fields)?;
        let (answer, fields) = self.pipes.receive()?;
        let ((id, text), detail) = match answer {
            Answer::Done => return Ok(fields),
            Answer::Declined => return Err(BackendError::Unsupported),
            Answer::Raised(detail) => (("exception", "the function raises an exception"), detail),
            Answer::WrongResult(detail) => (("wrong-shape", "the result has another shape or type"), detail),
            Answer::ChangedWeight(detail) => (CHANGES_INPUT, detail),
            Answer::WroteFarOutside(detail) => (WRITES_OUTSIDE, detail),
        };
        Err(BackendError::Faulted { id, text, detail })
    }
}

impl Drop for PythonFunction {
    /// Tells Python that what follows is the report.
    fn drop(&mut self) {
        // If Python has gone, nobody is left to tell.
        let _ = self.pipes.send(json!({ "do": "finish" }), &no_fields());
    }
}

impl Backend for PythonFunction {
    type Buffer = Handle;
    type Kernel = Handle;

    fn describe(&self) -> Description {
        Description { name: self.greeting.name.clone(), device: self.greeting.device.clone() }
    }

    fn is_gpu(&self) -> Option<bool> {
        self.greeting.is_gpu
    }

    /// The settings go first, so that the weights of a case that is declined need not travel.
    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Handle, BackendError> {
        let (kernel, mut fields) = (self.handle(), no_fields());
        FieldWriter { file: &mut fields, prefix: String::new() }.op(op);
        let tensors = TensorFile { tensors: std::mem::take(&mut fields.tensors), ..no_fields() };
        // Text alone does not show the type of these settings.
        let typed = op.fields().into_iter().filter_map(|(key, field)| match field {
            Field::Unset => Some((key, Value::Null)),
            Field::Number(number) => Some((key, number.into())),
            Field::Text(text) => Some((key, text.into())),
            _ => None,
        });
        let offer = json!({
            "do": "offer", "kernel": *kernel.0, "op": op.name(), "type": dtype_of(precision),
            "tensors": Vec::from_iter(tensors.tensors.keys()), "typed": Value::from_iter(typed),
            "gives_ids": op.gives_ids(),
        });
        self.ask(offer, &fields)?;
        self.pipes.send(json!({ "do": "load", "kernel": *kernel.0 }), &tensors)?;
        Ok(kernel)
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Handle, BackendError> {
        let (buffer, mut fields) = (self.handle(), no_fields());
        let (dtype, bytes) = (dtype_of(precision), precision.encode(values).into());
        fields.tensors.insert(VALUES.to_owned(), StoredTensor { dtype, shape: vec![values.len()], bytes });
        self.pipes.send(json!({ "do": "upload", "buffer": *buffer.0 }), &fields)?;
        Ok(buffer)
    }

    fn run(&mut self, kernel: &Handle, call: Call<'_, Handle>) -> Result<(), BackendError> {
        let rows = |buffer: &Handle, Layout { offset, rows, columns, stride }| {
            [*buffer.0, offset, rows, columns, stride]
        };
        let request = json!({
            "do": "run", "kernel": *kernel.0, "tokens": call.tokens, "start": call.start,
            "inputs": Vec::from_iter(call.inputs.iter().map(|view| rows(view.buffer, view.layout))),
            "state": Vec::from_iter(call.state.iter().map(|buffer| *buffer.0)),
            "output": rows(call.output.buffer, call.output.layout),
        });
        self.ask(request, &no_fields()).map(drop)
    }

    fn download(&mut self, buffer: &Handle) -> Result<Vec<f32>, BackendError> {
        let fields = self.ask(json!({ "do": "download", "buffer": *buffer.0 }), &no_fields())?;
        let decoded = |values: &StoredTensor| Some(values.precision()?.decode(&values.bytes));
        fields.tensors.get(VALUES).and_then(decoded).ok_or_else(|| broken("a buffer has no values"))
    }
}
