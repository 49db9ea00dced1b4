mod deaths;
mod messages;
mod pair;
mod proofs;
mod streams;
