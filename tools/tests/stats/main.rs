//! `accel stats` and the files that it reads, with the library's own writer in a second process.

mod changes;
mod damage;
mod files;
mod fixture;
mod output;
mod reasons;
#[path = "../../../tests/src/skipping.rs"]
mod skipping;
mod views;
