//! The ring core over a fake device.

mod fake;
mod limits;
mod model;
mod properties;
