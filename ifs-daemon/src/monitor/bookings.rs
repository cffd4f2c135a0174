//! The tasks that commands on this node have just placed, so that a burst of commands does not pick one node.

use std::collections::VecDeque;
use std::time::Duration;

use ifs_proto::load::{Booking, BookingList};
use parking_lot::Mutex;

use crate::runtime::clock::Instant;

/// A booking without a process lasts this long, which is time for its task to start and for the next forecast to show
/// it.
const UNOWNED_LIFE: Duration = Duration::from_secs(3);
/// Past this many bookings, the oldest are dropped.
const MAX_BOOKINGS: usize = 16_384;

#[derive(Debug, Default)]
pub struct Bookings(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    version: u64,
    entries: VecDeque<Entry>,
}

#[derive(Debug)]
struct Entry {
    booking: Booking,
    made: Instant,
    /// This tells the process from a later one with the same id.
    owner_start_time: Option<u64>,
}

impl Bookings {
    pub fn list(&self, now: Instant) -> BookingList {
        let mut state = self.0.lock();
        state.entries.retain(|entry| match entry.booking.pid {
            Some(pid) => entry.owner_start_time.is_some() && start_time(pid) == entry.owner_start_time,
            None => now - entry.made < UNOWNED_LIFE,
        });
        let aged = |entry: &Entry| (entry.booking.clone(), (now - entry.made).as_secs_f64());
        BookingList { version: state.version, bookings: state.entries.iter().map(aged).collect() }
    }

    /// Adds the bookings, unless others have booked since the version that the caller has `seen`.
    pub fn book(&self, seen: Option<u64>, bookings: Vec<Booking>, now: Instant) -> bool {
        let mut state = self.0.lock();
        if seen.is_some_and(|seen| seen != state.version) {
            return false;
        }
        state.version += 1;
        let entry = |booking: Booking| Entry { owner_start_time: booking.pid.and_then(start_time), booking, made: now };
        state.entries.extend(bookings.into_iter().take(MAX_BOOKINGS).map(entry));
        let excess = state.entries.len().saturating_sub(MAX_BOOKINGS);
        state.entries.drain(..excess);
        true
    }
}

/// Returns the start time of a process, unless it has ended.
fn start_time(pid: u32) -> Option<u64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = std::str::from_utf8(after_name).ok()?.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn booking(node: &str, pid: Option<u32>) -> Vec<Booking> {
        vec![Booking { node: node.into(), cores: 1, seconds: 1.0, pid }]
    }

    #[test]
    fn a_booking_made_on_an_old_list_is_refused() {
        let (bookings, now) = (Bookings::default(), Instant::now());
        let seen = Some(bookings.list(now).version);
        assert!(bookings.book(seen, booking("a", None), now));
        assert!(!bookings.book(seen, booking("b", None), now));
        assert!(bookings.book(None, booking("c", None), now));
        assert_eq!(bookings.list(now).bookings.len(), 2);
    }

    #[test]
    fn bookings_end_with_their_process_or_soon() {
        let (bookings, now) = (Bookings::default(), Instant::now());
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        bookings.book(None, booking("owned", Some(child.id())), now);
        bookings.book(None, booking("unowned", None), now);
        let left = bookings.list(now + UNOWNED_LIFE).bookings;
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(left.iter().map(|(booking, age)| (&*booking.node, *age)).collect::<Vec<_>>(), [("owned", 3.0)]);
        assert!(bookings.list(now).bookings.is_empty());
    }
}
