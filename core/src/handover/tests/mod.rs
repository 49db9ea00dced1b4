//! The machines alone, in virtual time.

mod nic;
mod paired;
mod parts;
mod select;
mod table;
