//! The TCP engine in virtual time.

mod simulation;
mod streams;
