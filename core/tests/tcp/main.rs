//! The TCP engine in virtual time, and its frames against etherparse.

mod closing;
mod congestion;
mod frames;
mod garbage;
mod hostile;
mod memory;
mod rare;
mod receiving;
mod repairing;
mod script;
mod sending;
mod simulation;
mod streams;
