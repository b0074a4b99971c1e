//! A progress bar that appears only on a terminal, and only once work has taken a while.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use layerdiff::Progress;

const DELAY: Duration = Duration::from_millis(500);

/// Does `work` with a bar, which is gone afterwards.
pub fn with_bar<T>(work: impl FnOnce(Progress) -> T) -> T {
    let style = ProgressStyle::with_template("{bar:40} {percent}%, {eta} left");
    let bar = ProgressBar::hidden().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let result = work(&|done, total| {
        if bar.is_hidden() && bar.elapsed() > DELAY {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    result
}
