//! Feeds the ranking from a live pool.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ifs_client::Client;

use crate::board::{Board, Holding, Holdings};
use crate::wire::{Booking, BookingList, Command, PoolStatus};
use crate::{Candidate, Placement, Result, Task};

/// Daemons forecast no more often than this.
const FORECAST_LIFE: Duration = Duration::from_secs(1);
/// Times that a command yields to others that booked first, before it books regardless.
const BOOKING_ATTEMPTS: u32 = 64;
/// A node's first few bookings with no process and no duration are likely someone looking, and weigh little.
const GLANCES: usize = 6;
const GLANCE_SECONDS: f64 = 0.005;

/// Places tasks, and remembers them: each counts toward the load that the next one sees.
///
/// Files are looked up afresh in every call, and the nodes' forecasts once a second.
#[derive(Debug)]
pub struct Placer {
    client: Client,
    board: Board,
    epoch: Instant,
    forecast_until: Option<Instant>,
}

impl Placer {
    /// A placer for the pool behind `client`.
    pub fn new(client: Client) -> Self {
        Self { client, board: Board::default(), epoch: Instant::now(), forecast_until: None }
    }

    /// The connection, for other queries.
    #[doc(hidden)]
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    /// Gives the connection back.
    #[doc(hidden)]
    pub fn into_client(self) -> Client {
        self.client
    }

    /// Every node that could take the task, best first. Adds nothing to their load.
    ///
    /// ```no_run
    /// # use scheduler_hook::{Placer, Task};
    /// # let mut placer = Placer::new(ifs_client::Client::connect(ifs_client::Mount::from_env()?)?);
    /// // A hostfile for an MPI task on four nodes.
    /// for node in placer.rank(&Task::new(["mesh"]).require_cores(32))?.iter().take(4) {
    ///     println!("{}", node.name);
    /// }
    /// # Ok::<(), scheduler_hook::Error>(())
    /// ```
    pub fn rank(&mut self, task: &Task) -> Result<Vec<Candidate>> {
        self.rank_at_least(task, 1)
    }

    /// Like `rank`, but fails unless `count` nodes fit.
    #[doc(hidden)]
    pub fn rank_at_least(&mut self, task: &Task, count: usize) -> Result<Vec<Candidate>> {
        let holdings = self.look(std::slice::from_ref(task))?;
        self.board.rank(task, &holdings, count, self.now())
    }

    /// Picks the best node, and counts the task toward its load.
    pub fn place(&mut self, task: &Task) -> Result<Placement> {
        let holdings = self.look(std::slice::from_ref(task))?;
        self.board.place(task, &holdings, self.now())
    }

    /// Places tasks in order, much quicker than one by one. A task that fits nowhere does not stop the rest.
    pub fn place_all(&mut self, tasks: &[Task]) -> Result<Vec<Result<Placement>>> {
        let (holdings, now) = (self.look(tasks)?, self.now());
        Ok(tasks.iter().map(|task| self.board.place(task, &holdings, now)).collect())
    }

    /// Frees the cores of a task that has ended. Only [`Task::until_finished`] makes this necessary.
    ///
    /// ```no_run
    /// # use scheduler_hook::{Placer, Task};
    /// # let mut placer = Placer::new(ifs_client::Client::connect(ifs_client::Mount::from_env()?)?);
    /// let placement = placer.place(&Task::new(["reads.fastq"]).until_finished())?;
    /// std::process::Command::new("ssh").args([&placement.node, "align", "/ifs/reads.fastq"]).status()?;
    /// placer.finish(&placement);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn finish(&mut self, placement: &Placement) {
        self.board.finish(placement, self.now());
    }

    /// Picks `count` nodes for a command that places one task, and books them in the daemon, where other commands see
    /// them: as long as this process lives if the task is `until_finished`, else for a few seconds.
    #[doc(hidden)]
    pub fn book(&mut self, task: &Task, count: usize) -> Result<Vec<Candidate>> {
        let holdings = self.look(std::slice::from_ref(task))?;
        let pid = task.until_finished.then(std::process::id);
        let mut attempts = 0;
        loop {
            let list = self.read_bookings()?;
            let mut best = self.board.rank(task, &holdings, count, self.now())?;
            best.truncate(count);
            let booking = |node: &Candidate| {
                let earlier = list.bookings.iter().filter(|(booking, _)| booking.node == node.name).count();
                let glance = pid.is_none() && task.duration.is_none() && earlier < GLANCES;
                let seconds = if glance { GLANCE_SECONDS } else { task.seconds() };
                Booking { node: node.name.clone(), cores: task.busy_cores(), seconds, pid }
            };
            attempts += 1;
            let seen = (attempts < BOOKING_ATTEMPTS).then_some(list.version);
            let booked = self.client.query(&Command::Book { seen, bookings: best.iter().map(booking).collect() });
            if unless_refused(booked)?.unwrap_or(true) {
                return Ok(best);
            }
        }
    }

    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    fn read_bookings(&mut self) -> Result<BookingList> {
        let list: BookingList = unless_refused(self.client.query(&Command::Bookings))?.unwrap_or_default();
        self.board.set_bookings(&list.bookings, self.now());
        Ok(list)
    }

    fn look<'a>(&mut self, tasks: &'a [Task]) -> Result<Holdings<'a>> {
        let mut paths: Vec<&PathBuf> = tasks.iter().flat_map(|task| &task.inputs).collect();
        paths.sort_unstable_by_key(|path| path.as_os_str());
        paths.dedup_by_key(|path| path.as_os_str());
        let mut holdings = Holdings::default();
        self.locate(&paths, &mut holdings)?;
        let begun = Instant::now();
        if self.forecast_until.is_none_or(|until| begun >= until) {
            self.board.set_nodes(&self.client.query::<PoolStatus>(&Command::Status)?.nodes);
            self.read_bookings()?;
            // A silent node makes the asking slow, and it must not take up most of the time.
            self.forecast_until = Some(Instant::now() + FORECAST_LIFE.max(4 * begun.elapsed()));
        }
        Ok(holdings)
    }

    fn locate<'a>(&mut self, paths: &[&'a PathBuf], holdings: &mut Holdings<'a>) -> Result<()> {
        match self.client.locate(paths) {
            Ok(found) => holdings.extend(paths.iter().zip(found).filter_map(|(&path, found)| {
                let found = found?;
                // Holes, and bytes that no node holds, cost every node the same.
                let size = found.size.min(found.nodes.values().sum());
                (size > 0).then_some((path, Holding { size, nodes: found.nodes }))
            })),
            // A path that cannot be examined favours no node. The task is the one to complain of it.
            Err(ifs_client::Error::File { .. }) if paths.len() <= 1 => (),
            Err(ifs_client::Error::File { .. }) => {
                let (left, right) = paths.split_at(paths.len() / 2);
                self.locate(left, holdings)?;
                self.locate(right, holdings)?;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

/// Only the pool's own user has bookings. Others, under `--allow-other`, place without them.
fn unless_refused<T>(answer: ifs_client::Result<T>) -> Result<Option<T>> {
    match answer {
        Err(ifs_client::Error::Refused { .. }) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}
