//! Ranks that keep one file open, as MPI-IO does. Each writes bytes of its own, and after a sync, a barrier and another
//! sync, all of them read all those bytes.

use futures_util::future::join_all;
use ifs_proto::Result;

use super::Round;
use crate::chance::{content, pick};

pub async fn run(round: &Round) -> Result<()> {
    let (path, stripe) = (&round.path("shared"), pick(&[3, 700, 5000]));
    round.process().write(path, &[], true).await?;
    let (mut ranks, mut wanted) = (Vec::new(), Vec::new());
    for process in (0..fastrand::usize(2..5)).map(|_| round.hasty_process()) {
        ranks.push((process.open(path, libc::O_RDWR).await?, process));
    }
    for _ in 0..fastrand::usize(2..8) {
        let (row, mut writes) = (fastrand::usize(..3) * ranks.len(), Vec::new());
        for (rank, (file, process)) in ranks.iter().enumerate() {
            let (at, bytes) = ((row + rank) * stripe, content(fastrand::u64(..), stripe));
            wanted.resize(wanted.len().max(at + stripe), 0);
            wanted[at..at + stripe].copy_from_slice(&bytes);
            writes.push(async move {
                process.call(("write", path, at), file.write(at as u64, &bytes)).await?;
                process.call(("fsync", path), file.sync()).await
            });
        }
        join_all(writes).await.into_iter().collect::<Result<()>>()?;
        let reads = ranks.iter().map(|(file, process)| async {
            process.call(("fsync", path), file.sync()).await?;
            let found = process.call(("read", path), file.read()).await?;
            assert!(found == wanted, "n{} misses synced bytes of {path}", process.seat());
            Ok(())
        });
        join_all(reads.collect::<Vec<_>>()).await.into_iter().collect::<Result<()>>()?;
        round.rest().await;
    }
    Ok(())
}
