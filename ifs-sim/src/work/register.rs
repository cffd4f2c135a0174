//! One value that a writer keeps changing, from one node after another, while readers on all nodes watch it.
//!
//! A change shows everywhere when its call returns. Once one node has seen it, no node but the writer's sees an older
//! value. If it was synced or seen by another node, it outlives the writer's node.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use ifs_proto::Result;
use parking_lot::Mutex;

use super::Round;
use crate::chance::{content, dawdle, number_in, pick};
use crate::world::Process;

#[derive(Clone, Copy, Debug)]
enum Style {
    /// A new file is renamed over the old.
    Replace,
    Overwrite,
    /// The value is the file's size.
    Resize,
}

/// Its times come from `World::next`.
struct Version {
    writer: Process,
    done: Option<u64>,
    synced: Option<u64>,
    /// A failed change may take effect at any later time.
    has_failed: bool,
    seen: Vec<(Process, u64)>,
}

struct Register<'a> {
    round: &'a Round,
    path: String,
    style: Style,
    len: usize,
    versions: Mutex<Vec<Version>>,
}

pub async fn run(round: &Round) -> Result<()> {
    let style = pick(&[Style::Replace, Style::Replace, Style::Overwrite, Style::Resize]);
    let len = if matches!(style, Style::Replace) { pick(&[20, 3000, 3000, 140_000]) } else { pick(&[20, 3000]) };
    let register = Register { round, path: round.path("value"), style, len, versions: Mutex::default() };
    round.process().write(&register.path, &[], true).await?;
    register.write(true).await?;
    let is_over = AtomicBool::new(false);
    let write = async {
        for _ in 0..fastrand::usize(5..30) {
            round.allow_failure(register.write(fastrand::bool()).await);
            round.rest().await;
        }
        is_over.store(true, Relaxed);
    };
    let watch = || async {
        for _ in (0..60).take_while(|_| !is_over.load(Relaxed)) {
            round.allow_failure(register.read().await);
            dawdle(round.rest_ms / 2 + 2).await;
        }
    };
    tokio::join!(write, join_all((0..3).map(|_| watch())));
    round.audit(|| register.read()).await
}

impl Register<'_> {
    fn process(&self) -> Process {
        if matches!(self.style, Style::Overwrite) { self.round.hasty_process() } else { self.round.process() }
    }

    async fn write(&self, syncs: bool) -> Result<()> {
        let (writer, number, world) = (self.process(), self.versions.lock().len(), &self.round.world);
        let version = Version { writer: writer.clone(), done: None, synced: None, has_failed: false, seen: Vec::new() };
        self.versions.lock().push(version);
        self.change(&writer, number as u64).await.inspect_err(|_| self.versions.lock()[number].has_failed = true)?;
        self.versions.lock()[number].done = Some(world.next());
        if syncs {
            writer.sync_names().await?;
            self.versions.lock()[number].synced = Some(world.next());
        }
        Ok(())
    }

    async fn change(&self, writer: &Process, number: u64) -> Result<()> {
        let (path, bytes) = (&self.path, content(number, self.len));
        if matches!(self.style, Style::Replace) {
            let new = self.round.path(number);
            writer.write(&new, &bytes, true).await?;
            return writer.rename(&new, path).await;
        }
        let file = writer.open(path, pick(&[libc::O_WRONLY, libc::O_RDWR])).await?;
        match self.style {
            Style::Resize => writer.call(("truncate", path, number), file.truncate(number)).await?,
            _ => writer.call(("write", path, number), file.write(0, &bytes)).await?,
        }
        writer.call(("close", path), file.close()).await
    }

    async fn read(&self) -> Result<()> {
        let (reader, path, begun) = (self.process(), &self.path, self.round.world.next());
        let (seat, style) = (reader.seat(), self.style);
        let number = match style {
            Style::Resize => reader.call(("stat", path), reader.kernel().stat(path)).await?.size,
            _ => {
                let bytes = reader.read(path).await?;
                assert!(bytes == content(number_in(&bytes), self.len), "n{seat} has read wrong bytes from {path}");
                number_in(&bytes)
            }
        } as usize;
        let mut versions = self.versions.lock();
        let is_before = |time: &u64| *time < begun;
        for (later, version) in versions.iter().enumerate().skip(number + 1).filter(|_| !versions[number].has_failed) {
            let own = version.writer.seat();
            let has_seen =
                |(witness, at): &(Process, u64)| is_before(at) && witness.seat() != own && !witness.has_died();
            let broken = match () {
                () if version.synced.iter().any(is_before) => "was synced",
                () if version.done.iter().any(is_before) && !version.writer.has_died() => "was written",
                () if seat != own && version.seen.iter().any(has_seen) => "was seen",
                () => continue,
            };
            panic!("n{seat} has read version {number} of {path} ({style:?}) after {later} from n{own} {broken}");
        }
        versions[number].seen.push((reader, self.round.world.next()));
        Ok(())
    }
}
