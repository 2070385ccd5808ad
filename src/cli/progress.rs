//! A progress bar that appears on a terminal once the work has taken a second.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const SHOW_AFTER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// Draws on standard error, and is wiped when dropped. Drop it before printing.
pub(super) struct Progress {
    bar: ProgressBar,
    painter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// A bar of `steps`, or a spinner where their number is not known.
    pub fn start(doing: &str, steps: Option<u64>) -> Self {
        let template = match steps {
            Some(_) => "{msg} [{bar:30}] {percent}% {elapsed}",
            None => "{msg} {spinner} {elapsed}",
        };
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = ProgressBar::with_draw_target(steps, ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> "))
            .with_message(crate::report::Plain(doing).to_string());

        let (stop, stopped) = mpsc::channel();
        let shown = bar.clone();
        let paint = move || {
            let lasts = |time| stopped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if lasts(SHOW_AFTER) {
                shown.set_draw_target(ProgressDrawTarget::stderr());
                while lasts(TICK) {
                    shown.tick();
                }
            }
        };
        let painter = thread::Builder::new().spawn(paint).ok().map(|thread| (stop, thread));
        Self { bar, painter }
    }

    pub fn advance(&self, steps: u64) {
        self.bar.inc(steps);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.painter.take() {
            drop(stop);
            thread.join().ok();
        }
        self.bar.finish_and_clear();
    }
}
