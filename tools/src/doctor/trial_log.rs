//! Keeps what the core logs during a trial: the step that failed, and its error.

use std::sync::Mutex;

use log::{LevelFilter, Log, Metadata, Record};
use sockaccel_core::sys::lock;

static LINES: Lines = Lines(Mutex::new(Vec::new()));

struct Lines(Mutex<Vec<String>>);

impl Log for Lines {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        lock(&self.0).push(record.args().to_string());
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&LINES).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub fn take() -> Vec<String> {
    std::mem::take(&mut lock(&LINES.0))
}
