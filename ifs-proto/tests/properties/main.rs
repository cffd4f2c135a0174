//! Properties of the parts that do no I/O, each against a model too simple to be wrong.

mod codec;
mod layout;
mod locks;
mod multicast;
mod protect;
mod released;
mod ring;
mod view;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    if matches!(config.rng_seed, RngSeed::Random) { Config { rng_seed: RngSeed::Fixed(1), ..config } } else { config }
}
