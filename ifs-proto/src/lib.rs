//! Ids, the ring, records, messages and errors. No I/O. Internal to ifs: nothing here is stable.
#![doc(hidden)]

pub mod control;
