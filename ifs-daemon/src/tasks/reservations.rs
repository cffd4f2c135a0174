//! Counts the cores, GPUs and memory that one node's tasks hold, and keeps the line of those that wait.
//!
//! A task may pass earlier ones, but only with what they will not need. So small tasks cannot starve a large one.

use std::collections::{BTreeSet, VecDeque};

use ifs_proto::tasks::{Resources, TaskId};
use rustc_hash::FxHashMap;

pub struct Reservations {
    free: Resources,
    /// What is free and not needed by the tasks in line.
    spare: Resources,
    free_gpus: BTreeSet<usize>,
    held: FxHashMap<TaskId, (Resources, Vec<usize>)>,
    line: VecDeque<(TaskId, Resources)>,
}

impl Reservations {
    pub fn new(capacity: Resources) -> Self {
        let (free_gpus, (held, line)) = ((0..capacity.gpus as usize).collect(), Default::default());
        Self { free: capacity, spare: capacity, free_gpus, held, line }
    }

    pub fn spare(&self) -> Resources {
        self.spare
    }

    /// The places of the task's GPUs in the node's list, or `None` if it has not been granted anything yet.
    pub fn gpus_of(&self, task: TaskId) -> Option<&[usize]> {
        self.held.get(&task).map(|held| &*held.1)
    }

    /// Grants the task what it asks for if that is spare, and otherwise puts it in line.
    pub fn ask(&mut self, task: TaskId, asked: Resources) {
        if asked.fits_in(self.spare) {
            self.free = self.free.minus(asked);
            let gpus = (0..asked.gpus).filter_map(|_| self.free_gpus.pop_first()).collect();
            self.held.insert(task, (asked, gpus));
        } else {
            self.line.push_back((task, asked));
        }
        self.spare = self.spare.minus(asked);
    }

    /// Frees what the task holds, or takes it out of line. Returns the tasks whose turn has come by that.
    pub fn release(&mut self, task: TaskId) -> Vec<TaskId> {
        if let Some((held, gpus)) = self.held.remove(&task) {
            if held == Resources::default() {
                return Vec::new();
            }
            self.free = self.free.plus(held);
            self.free_gpus.extend(gpus);
        }
        self.spare = self.free;
        let mut granted = Vec::new();
        for (waiter, asked) in std::mem::take(&mut self.line).into_iter().filter(|waiter| waiter.0 != task) {
            granted.extend(asked.fits_in(self.spare).then_some(waiter));
            self.ask(waiter, asked);
        }
        granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(cores: u64, gpus: u64) -> Resources {
        Resources { cores, gpus, memory_bytes: 0 }
    }

    #[test]
    fn small_tasks_pass_a_waiting_one_only_with_what_it_will_not_need() {
        let mut node = Reservations::new(resources(4, 1));
        for (task, asked) in [(1, resources(1, 1)), (2, resources(1, 1)), (3, resources(2, 0)), (4, resources(1, 0))] {
            node.ask(TaskId(task), asked);
        }
        assert_eq!([1, 2, 3, 4].map(|task| node.gpus_of(TaskId(task))), [Some(&[0][..]), None, Some(&[]), None]);
        assert_eq!(node.release(TaskId(1)), [TaskId(2), TaskId(4)]);
        assert_eq!(node.gpus_of(TaskId(2)), Some(&[0][..]));
    }

    #[test]
    fn a_large_task_is_not_starved_and_leaves_the_line_when_it_is_given_up() {
        let mut node = Reservations::new(resources(2, 0));
        for (task, cores) in [(1, 1), (2, 1), (3, 2), (4, 1), (5, 2), (6, 1)] {
            node.ask(TaskId(task), resources(cores, 0));
        }
        let turns = [1, 2, 3, 5].map(|task| Vec::from_iter(node.release(TaskId(task)).iter().map(|task| task.0)));
        assert_eq!(turns, [vec![], vec![3], vec![4], vec![6]]);
    }
}
