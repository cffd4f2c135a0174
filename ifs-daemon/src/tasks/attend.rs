//! Has this node's launcher start a task, and tells the history of its beginning and its end.
//!
//! The task's parent sends a [`Beginning`] and waits for a byte. It sends a byte when the task has ended, then an [`Ending`]
//! once the task's files are closed, and waits for a byte again.

use std::sync::Arc;

use ifs_proto::history::{Beginning, Doubt, Ending, Rerun};
use ifs_proto::limits::MAX_MESSAGE_BYTES;
use ifs_proto::tasks::{LOST, Order, TaskId};
use ifs_proto::{Error, Result, codec};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::Tasks;

struct Parent(BufReader<UnixStream>);

impl Parent {
    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let length = Some(self.0.read_u32_le().await? as usize).filter(|&length| length <= MAX_MESSAGE_BYTES);
        let mut bytes = vec![0; length.ok_or(Error::TooBig)?];
        self.0.read_exact(&mut bytes).await?;
        codec::decode(&bytes)
    }

    /// A parent that has gone shows at the next read.
    async fn answer(&mut self) {
        let _ = self.0.write_all(&[0]).await;
    }

    async fn await_end(&mut self, ended: impl FnOnce()) -> Ending {
        self.answer().await;
        let _ = self.0.read_u8().await;
        ended();
        self.receive().await.unwrap_or(Ending { status: LOST, doubt: Some(Doubt::Unfinished), refusal: None })
    }
}

impl Tasks {
    /// Starts the task that `connection` leads to, and returns when it is on record. `ended` is called at its end.
    pub(super) async fn attend(
        self: &Arc<Self>,
        task: TaskId,
        connection: UnixStream,
        ended: impl FnOnce(),
    ) -> Result<()> {
        let mut parent = Parent(BufReader::new(self.launcher.start(Order::Task, connection).await?));
        // The caller may have gone before it had sent the task.
        let Ok(beginning) = parent.receive().await else { return Ok(()) };
        let recording = self.history.begin(task, beginning).await;
        let ending = parent.await_end(ended).await;
        Box::pin(recording.end(ending)).await;
        parent.answer().await;
        Ok(())
    }

    /// Runs a task again. `attend` is given its parent's process id before it starts. Giving up the wait ends the task.
    pub async fn rerun<T>(&self, rerun: &Rerun, attend: impl FnOnce(u32) -> T) -> Result<Ending> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut parent = Parent(BufReader::new(self.launcher.start(Order::Rerun, theirs).await?));
        ours.write_all(&codec::encode_framed(rerun)?).await?;
        let _attended = attend(parent.receive::<Beginning>().await?.pid);
        Ok(parent.await_end(|| ()).await)
    }
}
