//! Does one job of scaling.py through the library, with the system's allocator, as a user's test would.
//!
//! The arguments are the job, a model, a size, a trace of that many tokens, and a file to write.

use std::path::Path;

use layerdiff::show::Overview;
use layerdiff::{
    Bench, Bisect, Check, Cpu, Diff, Error, GraphEngine, Lifecycle, Model, Precision, Schedule, Speculation,
    Suite, Trace, Verify, WeightsReport, Widths, write_graph,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [job, name, size, trace, output] = &arguments[..] else {
        println!("benches/scaling.py runs this");
        return Ok(());
    };
    let (model, size, output) = (Model::open(name)?, size.parse()?, Path::new(output));
    let (tokens, trace) = (Vec::from_iter(1..=size as u32), || Trace::open(Path::new(trace)));
    let check =
        Check::new(&model).schedule(Schedule::consecutive([&tokens[..size - 1], &tokens[size - 1..]]));
    let bisect = Bisect::default().model(&model).prompt(tokens);
    let engine = || GraphEngine::new(&model, Cpu, Precision::F32).map_err(Error::from);
    match job.as_str() {
        "check" => check.run(Cpu)?.assert_passed(),
        "record" => check.record(Cpu, output)?,
        "verify" => Verify::new(&model).run(&trace()?)?.assert_passed(),
        "diff" => Diff::new(&trace()?).run(&trace()?)?.assert_passed(),
        "show" => drop(Overview::new(&trace()?, None)?),
        "bisect width" => bisect.width(&mut engine()?, Widths::default())?.assert_passed(),
        "bisect batch" => bisect.batch(&mut engine()?)?.assert_passed(),
        "bisect speculative" => bisect.speculative(&mut engine()?, Speculation::default())?.assert_passed(),
        "bisect lifecycle" => bisect.lifecycle(engine, Lifecycle::default())?.assert_passed(),
        "bench" => drop(Bench { prefill: size, ..Bench::default() }.model(&model, Cpu)?),
        "ops" => Suite::default().only("attention").random_cases(size).run(Cpu)?.assert_passed(),
        "weights" => WeightsReport::audit(name, &|_, _| {})?.assert_passed(),
        "graph" => write_graph(&model, output)?,
        _ => return Err(format!("there is no job {job}").into()),
    }
    Ok(())
}
