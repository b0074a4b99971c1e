//! Runs tasks on all cores.
//!
//! Each parallel iterator of rayon or ndarray compiles a scheduler of its own, which adds up to much of a build. These
//! functions share one. A task costs a lock and an indirect call, so it should take a microsecond or more.

use std::sync::Mutex;

use rayon::prelude::*;

/// Runs `work` on each task. A single task runs on this thread.
pub fn for_each<T: Send>(tasks: impl IntoIterator<Item = T>, work: impl Fn(T) + Sync) {
    let tasks = Vec::from_iter(tasks.into_iter().map(|task| Mutex::new(Some(task))));
    for_each_index(tasks.len(), &|index| {
        let task = tasks[index].lock().ok().and_then(|mut task| task.take());
        work(task.expect("each task is taken once"));
    });
}

/// The result of `work` on each task, in the order of the tasks.
pub fn map<T: Send, U: Send>(tasks: impl IntoIterator<Item = T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    let mut slots = Vec::from_iter(tasks.into_iter().map(|task| (Some(task), None)));
    for_each(&mut slots, |(task, result)| *result = task.take().map(&work));
    slots.into_iter().map(|(_, result)| result.expect("each task has run")).collect()
}

fn for_each_index(count: usize, work: &(dyn Fn(usize) + Sync)) {
    (0..count).into_par_iter().for_each(work);
}
