//! The ways to reach other machines.

pub mod slurm;
pub mod ssh;
