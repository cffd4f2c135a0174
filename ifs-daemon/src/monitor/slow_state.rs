//! Whether this node is slow, after the Cactus Worm's contract monitor: its service time must be worse than both its
//! own history and its peers, by a share, for several periods in a row. As many good periods clear it.

use std::collections::VecDeque;

use ifs_proto::load::SlowRule;

use super::forecast::median;

const HISTORY: usize = 63;
/// Differences below this come and go with the kernel's scheduling, whatever share they are of an idle round trip.
const NOISE_SECONDS: f64 = 0.010;

#[derive(Debug, Default)]
pub struct SlowState {
    /// The service times of good periods only, so that a node never gets used to being slow.
    history: VecDeque<f64>,
    /// The number of periods in a row that speak against `slow` as it is.
    contrary_periods: u32,
    slow: bool,
}

impl SlowState {
    pub fn is_slow(&self) -> bool {
        self.slow
    }

    /// Takes one period's service times.
    pub fn observe(&mut self, own_seconds: f64, peers_seconds: &[f64], rule: &SlowRule) {
        let is_worse = |than: Option<f64>| {
            than.is_some_and(|than| own_seconds > than * (1.0 + rule.share) && own_seconds > than + NOISE_SECONDS)
        };
        let violated =
            is_worse(median(self.history.iter().copied())) && is_worse(median(peers_seconds.iter().copied()));
        if !violated {
            self.history.truncate(HISTORY - 1);
            self.history.push_front(own_seconds);
        }
        self.contrary_periods = if violated == self.slow { 0 } else { self.contrary_periods + 1 };
        if self.contrary_periods >= rule.periods {
            (self.slow, self.contrary_periods) = (violated, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each run is (periods, own ms, peers' ms); returns whether the node is slow after each.
    fn outcomes<const N: usize>(runs: [(usize, f64, f64); N]) -> [bool; N] {
        let (mut slow_state, rule) = (SlowState::default(), SlowRule { share: 0.5, periods: 3, ..SlowRule::default() });
        runs.map(|(periods, own, peers)| {
            (0..periods).for_each(|_| slow_state.observe(own / 1e3, &[peers / 1e3, peers / 1e3, 9.0], &rule));
            slow_state.is_slow()
        })
    }

    #[test]
    fn becomes_slow_stays_slow_and_recovers() {
        let runs = [(9, 1., 1.), (2, 50., 1.), (1, 50., 1.), (500, 50., 1.), (2, 1., 1.), (1, 1., 1.)];
        assert_eq!(outcomes(runs), [false, false, true, true, true, false]);
    }

    #[test]
    fn one_good_period_restarts_the_count() {
        assert_eq!(outcomes([(9, 1., 1.), (2, 50., 1.), (1, 1., 1.), (2, 50., 1.)]), [false; 4]);
    }

    #[test]
    fn history_peers_share_and_noise_each_acquit() {
        assert_eq!(outcomes([(20, 50., 1.)]), [false]);
        assert_eq!(outcomes([(9, 1., 1.), (5, 50., 50.)]), [false; 2]);
        assert_eq!(outcomes([(9, 100., 100.), (5, 149., 100.), (3, 151., 100.)]), [false, false, true]);
        assert_eq!(outcomes([(9, 0.1, 0.1), (5, 5., 0.1)]), [false; 2]);
    }
}
