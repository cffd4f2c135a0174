//! A chain of tasks whose outputs have one copy and are not synced.
//!
//! An output is never older than its input, and outlives its name while it is open. It reads as it was written or gives
//! EIO, and then `ifs lost` lists it.

use ifs_proto::{Error, Result};

use super::Round;
use crate::chance::{content, one_in, pick};
use crate::world::Process;

struct Output {
    path: String,
    bytes: Vec<u8>,
    writer: Process,
}

impl Output {
    /// Its name or its bytes may have gone with its writer's node.
    fn check(&self, read: Result<Vec<u8>>) -> Result<bool> {
        match read {
            Ok(bytes) if bytes == self.bytes => return Ok(true),
            Ok(bytes) => {
                assert!(self.writer.has_died() && self.bytes.starts_with(&bytes), "{} has wrong bytes", self.path)
            }
            Err(Error::NotFound | Error::Stale) if self.writer.has_died() => {}
            Err(error) => return Err(error),
        }
        Ok(false)
    }
}

pub async fn run(round: &Round) -> Result<()> {
    let (process, mut outputs) = (round.process(), Vec::new());
    process.call(("hint", &round.dir), process.kernel().hint(&round.dir, "replicas", "1")).await?;
    for _ in 0..12 {
        let (made, input) = (round.allow_failure(run_task(round, outputs.last()).await), outputs.pop());
        outputs.extend(input.filter(|_| made.as_ref().is_some_and(|made| !made.1)));
        outputs.extend(made.map(|made| made.0));
        round.rest().await;
    }
    for output in &outputs {
        let look = || async {
            let (reader, begun) = (round.hasty_process(), tokio::time::Instant::now());
            let read = output.check(reader.read(&output.path).await);
            if read == Err(Error::Lost) {
                let is_listed = reader.call("lost", reader.daemon.lost()).await?.contains(&output.path);
                assert!(is_listed || round.world.has_had(begun, |_| true), "{} is lost, but not listed", output.path);
                return Ok(false);
            }
            read
        };
        round.audit(look).await?;
    }
    Ok(())
}

/// Returns the task's output, and whether it has removed its input.
async fn run_task(round: &Round, input: Option<&Output>) -> Result<(Output, bool)> {
    let (task, number, removes) = (round.hasty_process(), round.world.next(), one_in(3));
    let read = async {
        let Some(input) = input else { return Ok(None) };
        let file = match task.open(&input.path, libc::O_RDONLY).await {
            Ok(file) => file,
            Err(error) => return input.check(Err(error)).map(|_| None),
        };
        if removes {
            let remover = round.process();
            remover.call(("unlink", &input.path), remover.kernel().remove(&input.path, false)).await?;
            crate::chance::dawdle(4000).await;
        }
        let read = async { Ok((task.call("fstat", file.stat()).await?, task.call("read", file.read()).await?)) };
        match read.await {
            Ok((attr, bytes)) => Ok(input.check(Ok(bytes))?.then_some(attr.mtime)),
            Err(error) => input.check(Err(error)).map(|_| None),
        }
    };
    let input_time = match read.await {
        Err(Error::Stale | Error::NotFound) if task.has_died() || input.is_some_and(|it| it.writer.has_died()) => None,
        read => read?,
    };
    let (path, bytes) = (round.path(number), content(number, pick(&[20, 3000, 3000, 300_000])));
    task.write(&path, &bytes, false).await?;
    match task.call(("stat", &path), task.kernel().stat(&path)).await {
        Ok(attr) => assert!(Some(attr.mtime) > input_time || task.has_died(), "{path} is older than its input"),
        Err(error) => assert!(task.has_died() || crate::world::is_failure(&error), "{path}: {error}"),
    }
    Ok((Output { path, bytes, writer: task }, removes))
}
