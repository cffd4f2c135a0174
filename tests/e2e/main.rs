//! End-to-end tests: the real command, real mounts, separate processes. One binary, so that it is linked once.
//!
//! Most tests are short shell scripts, as users write them. `harness.rs` runs them and `prelude.sh` has their helpers.

#[path = "../common/mod.rs"]
mod common;
#[macro_use]
mod harness;

mod bad_input;
mod benches;
mod buffered;
mod checkpoints;
mod clusters;
mod collectives;
mod conditions;
mod data_paths;
mod docs;
mod ending;
mod examples;
mod file_states;
mod generations;
mod guards;
mod in_place;
mod launching;
mod machines;
mod moving;
mod networks;
mod once;
mod page;
mod pitfalls;
mod place;
mod posix;
mod prelude;
mod programs;
mod queries;
mod remake;
mod reports;
mod restoring;
mod resubmitting;
mod results;
mod schedulers;
mod signals;
mod slow_target;
mod slurm;
mod sources;
mod steps;
mod surface;
mod targets;
mod tasks;
mod tiers;
mod why;
