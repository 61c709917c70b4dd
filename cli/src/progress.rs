//! A progress bar on stderr, if that is a terminal. It is erased when the work ends.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::text::tell;

/// How long work may take before a user who sees no bar is told that it goes on.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// A bar that counts up to `total`, or a spinner if the total is not known.
pub fn bar(message: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {percent}% ({eta} left)"),
        None => (ProgressBar::new_spinner(), "{msg} {spinner} {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = bar.with_style(style).with_message(message).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

/// Prints `message` once if `bar` is hidden and the work is slow. Drop the result when the work ends.
pub fn tell_if_slow(bar: &ProgressBar, message: &'static str) -> Sender<()> {
    let (working, ended) = mpsc::channel();
    if bar.is_hidden() {
        thread::spawn(move || {
            if ended.recv_timeout(LONGEST_SILENCE) == Err(RecvTimeoutError::Timeout) {
                tell(message);
            }
        });
    }
    working
}
