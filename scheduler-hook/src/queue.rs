//! When one node's cores will be free, if its booked tasks run in the order of booking. Times are seconds on the
//! caller's clock.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Booked {
    pub cores: u32,
    pub seconds: f64,
    pub start: f64,
    /// Stays until it is removed, although its time is up.
    pub held: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// By ticket, which rises.
    booked: BTreeMap<u64, Booked>,
    /// When each core is next free, ascending. Never empty after the first `replan`.
    free_at: Vec<f64>,
}

impl Queue {
    pub fn wait_seconds(&self, cores: u32, now: f64) -> f64 {
        (self.free_at[self.clamp(cores) - 1] - now).max(0.0)
    }

    pub fn busy_cores(&self, now: f64) -> usize {
        self.free_at.len() - self.free_at.partition_point(|&free| free <= now)
    }

    pub fn holds(&self, ticket: u64) -> bool {
        self.booked.contains_key(&ticket)
    }

    /// The cores that the tasks which should have started by now would keep busy.
    pub fn running_cores(&self, now: f64) -> f64 {
        let running = |task: &&Booked| task.start <= now && (task.held || task.start + task.seconds > now);
        self.booked.values().filter(running).map(|task| f64::from(task.cores)).sum()
    }

    /// Takes effect at the next `replan`.
    pub fn insert(&mut self, ticket: u64, task: Booked) {
        self.booked.insert(ticket, task);
    }

    /// Takes effect at the next `replan`.
    pub fn remove(&mut self, ticket: u64) {
        self.booked.remove(&ticket);
    }

    /// Queues a task behind all others.
    pub fn push(&mut self, ticket: u64, cores: u32, seconds: f64, held: bool, now: f64) {
        let start = self.occupy(cores, seconds, now);
        self.insert(ticket, Booked { cores, seconds, start, held });
    }

    /// Forgets the tasks whose time is up, and lays the rest out again on `cores` cores.
    pub fn replan(&mut self, cores: usize, now: f64) {
        self.free_at = vec![now; cores.max(1)];
        let mut booked = std::mem::take(&mut self.booked);
        booked.retain(|_, task| task.held || task.start + task.seconds > now);
        for task in booked.values_mut() {
            let age = now - task.start;
            if age < 0.0 {
                task.start = self.occupy(task.cores, task.seconds, now);
            } else {
                // An overdue task is taken to be half-way.
                self.occupy(task.cores, if age < task.seconds { task.seconds - age } else { age }, now);
            }
        }
        self.booked = booked;
    }

    /// Returns the start.
    fn occupy(&mut self, cores: u32, seconds: f64, now: f64) -> f64 {
        let (start, cores) = (now + self.wait_seconds(cores, now), self.clamp(cores));
        let end = start + seconds;
        let sooner = self.free_at.partition_point(|&free| free <= end);
        self.free_at[..cores].fill(end);
        self.free_at[..sooner.max(cores)].rotate_left(cores);
        start
    }

    fn clamp(&self, cores: u32) -> usize {
        (cores as usize).clamp(1, self.free_at.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(cores: usize, tasks: &[(u32, f64, bool)]) -> Queue {
        let mut queue = Queue::default();
        queue.replan(cores, 0.0);
        for (ticket, &(cores, seconds, held)) in (0..).zip(tasks) {
            queue.push(ticket, cores, seconds, held, 0.0);
        }
        queue
    }

    #[test]
    fn the_wait_is_for_the_first_cores_to_come_free() {
        let queue = queue(3, &[(1, 3600.0, false), (1, 5.0, false), (1, 2.0, false), (1, 1.0, false)]);
        assert_eq!([1, 2, 3, 99].map(|cores| queue.wait_seconds(cores, 1.0)), [2.0, 4.0, 3599.0, 3599.0]);
        assert_eq!(queue.busy_cores(4.0), 2);
    }

    #[test]
    fn a_task_that_ends_early_lets_the_rest_move_up() {
        let mut queue = queue(1, &[(1, 100.0, true), (1, 10.0, true)]);
        queue.remove(0);
        queue.replan(1, 1.0);
        assert_eq!(queue.wait_seconds(1, 1.0), 10.0);
    }

    #[test]
    fn only_held_tasks_outlast_their_time() {
        let mut queue = queue(2, &[(1, 1.0, true), (1, 1.0, false)]);
        queue.replan(2, 30.0);
        assert_eq!((queue.wait_seconds(1, 30.0), queue.wait_seconds(2, 30.0)), (0.0, 30.0));
        assert!(queue.holds(0) && !queue.holds(1));
    }
}
