//! The machines alone, in virtual time.

mod histories;
mod model;
mod nic;
mod paired;
mod parts;
mod select;
mod table;
