//! The steering table and dispatch, with fake sinks.

mod fake;
mod limits;
mod model;
mod properties;
