//! Which results of a chain of tasks are worth a second copy. All times are in seconds.
//!
//! A node's death loses the work back to the last result that has a copy. Deaths come at random, at a steady rate.

/// About how long a pool takes to go on after a death.
pub const FAILOVER_SECONDS: f64 = 7.0;

#[derive(Clone, Copy, Debug)]
pub struct Risk {
    /// The mean time between the deaths of one node.
    pub mtbf: f64,
    /// The time from a death until work goes on.
    pub failover: f64,
}

/// One task of a chain.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub work: f64,
    /// The time to copy its result, which is also the time to fetch that copy.
    pub copy: f64,
}

impl Risk {
    /// The expected time for `work` and a `copy` at its end, if each new attempt begins with a `fetch`.
    fn stretch(self, fetch: f64, work: f64, copy: f64) -> f64 {
        (self.mtbf + self.failover) * (fetch / self.mtbf).exp() * ((work + copy) / self.mtbf).exp_m1()
    }

    /// The expected time of the chain, if the results that `copies` marks get a copy.
    pub fn expected_time(self, chain: &[Link], copies: &[bool]) -> f64 {
        let (mut total, mut fetch, mut work) = (0.0, 0.0, 0.0);
        for (link, &is_copied) in chain.iter().zip(copies) {
            work += link.work;
            if is_copied {
                total += self.stretch(fetch, work, link.copy);
                (fetch, work) = (link.copy, 0.0);
            }
        }
        total + self.stretch(fetch, work, 0.0)
    }

    /// Marks the results whose copies give the chain its least expected time.
    pub fn best_copies(self, chain: &[Link]) -> Vec<bool> {
        // For each place in the chain: the least time from there on if all before is safe, and the next copy then.
        let mut best = vec![(0.0, None); chain.len() + 1];
        for start in (0..chain.len()).rev() {
            let fetch = start.checked_sub(1).map_or(0.0, |last| chain[last].copy);
            let (mut work, mut least) = (0.0, (f64::INFINITY, None));
            for (end, link) in chain.iter().enumerate().skip(start) {
                work += link.work;
                let time = self.stretch(fetch, work, link.copy) + best[end + 1].0;
                if time < least.0 {
                    least = (time, Some(end));
                }
            }
            let without = self.stretch(fetch, work, 0.0);
            best[start] = if without <= least.0 { (without, None) } else { least };
        }
        let mut copies = vec![false; chain.len()];
        std::iter::successors(best[0].1, |&end| best[end + 1].1).for_each(|end| copies[end] = true);
        copies
    }

    /// Decides as a task ends, when the rest of the chain is not known. `exposed` is the work that a loss would repeat,
    /// this task's included. A copy is made unless it would cost less, per second of work, after one more such task.
    pub fn is_worth_copying(self, exposed: f64, Link { work, copy }: Link) -> bool {
        let per_second = |work: f64| self.stretch(0.0, work, copy) / work;
        per_second(exposed) <= per_second(exposed + work.max(exposed / 100.0))
    }
}
