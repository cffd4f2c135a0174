//! The flags that say what makes a node slow, for a pool's start and for `ifs slow`.

use std::time::Duration;

use ifs_proto::load::{SlowChange, SlowRule};

#[derive(clap::Args)]
#[command(next_help_heading = "Slow nodes")]
pub struct SlowFlags {
    /// How often each node's service time is judged [default: 2s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    slow_period: Option<Duration>,
    /// How much worse than its history and its peers is too slow [default: 100%]
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    slow_share: Option<f64>,
    /// How many periods in a row make a node slow, or well again [default: 5]
    #[arg(long, value_name = "N", value_parser = periods)]
    slow_periods: Option<u32>,
    /// Drain a slow node, if the others are better and have room [default: no]
    #[arg(long, value_name = "yes|no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    slow_drain: Option<bool>,
}

impl SlowFlags {
    pub fn change(&self) -> SlowChange {
        SlowChange {
            period: self.slow_period,
            share: self.slow_share,
            periods: self.slow_periods,
            drain: self.slow_drain,
        }
    }
}

fn period(text: &str) -> Result<Duration, &'static str> {
    let period = super::values::duration(text)?;
    SlowRule { period, ..SlowRule::default() }.check().map(|()| period)
}

fn share(text: &str) -> Result<f64, &'static str> {
    let percent: f64 = text.strip_suffix('%').and_then(|number| number.parse().ok()).ok_or("give it like 50%")?;
    let share = percent / 100.0;
    SlowRule { share, ..SlowRule::default() }.check().map(|()| share)
}

fn periods(text: &str) -> Result<u32, &'static str> {
    let periods = text.parse().unwrap_or(0);
    SlowRule { periods, ..SlowRule::default() }.check().map(|()| periods)
}
