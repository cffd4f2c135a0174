//! Records that many nodes append to one log are whole, come once, and show within 5 s even if the log stays open.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ifs_proto::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Round;
use crate::chance::{content, number_in, one_in, pick};
use crate::world::Process;

const SHOWS_WITHIN: Duration = Duration::from_secs(5);

fn record(number: u64) -> Vec<u8> {
    content(number, [16, 100, 300, 1000, 3000, 9000][number as usize % 6])
}

fn parse(path: &str, mut log: &[u8]) -> BTreeSet<u64> {
    let mut found = BTreeSet::new();
    while !log.is_empty() {
        let number = number_in(log);
        log = log.strip_prefix(&record(number)[..]).unwrap_or_else(|| panic!("{path} has a torn record"));
        assert!(found.insert(number), "{path} has record {number} twice");
    }
    found
}

pub async fn run(round: &Round) -> Result<()> {
    let (path, world) = (&round.path("log"), &round.world);
    // Each record that was closed, with its writer unless it was synced too.
    let closed = Mutex::new(BTreeMap::<u64, Option<Process>>::new());
    round.process().write(path, &[], true).await?;
    let append = || async {
        let (writer, number, syncs) = (round.hasty_process(), world.next(), one_in(3));
        let file = writer.open(path, libc::O_APPEND | pick(&[libc::O_WRONLY, libc::O_RDWR])).await?;
        writer.call(("append", path, number), file.write(0, &record(number))).await?;
        if syncs {
            writer.call(("fsync", path), file.sync()).await?;
        }
        writer.call(("close", path), file.close()).await?;
        closed.lock().insert(number, (!syncs).then_some(writer));
        Ok(())
    };
    round.crowd(12, append).await;
    let found = parse(path, &round.audit(|| async { round.hasty_process().read(path).await }).await?);
    // A record is gone if its writer's node has died with it.
    for (number, writer) in closed.into_inner() {
        assert!(found.contains(&number) || writer.is_some_and(|it| it.has_died()), "{path} lacks record {number}");
    }
    follow(round).await
}

async fn follow(round: &Round) -> Result<()> {
    let (writer, path, begun) = (round.hasty_process(), &round.path("open"), Instant::now());
    let file =
        writer.open(path, libc::O_CREAT | pick(&[libc::O_WRONLY, libc::O_RDWR]) | pick(&[0, libc::O_APPEND])).await?;
    let bytes = content(0, pick(&[30, 5000]));
    writer.sync_names().await?;
    writer.call(("write", path), file.write(0, &bytes)).await?;
    sleep(SHOWS_WITHIN).await;
    let seen = round.hasty_process().read(path).await?;
    assert!(seen == bytes || round.world.has_had(begun, |_| true), "{path} shows {} bytes after 5 s", seen.len());
    writer.call(("close", path), file.close()).await
}
