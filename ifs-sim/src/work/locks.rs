//! A counter under a lock: one holder at a time, each of whom sees the last one's count, and a dead node frees its lock.

use ifs_proto::{LockMode, Result};
use parking_lot::Mutex;

use super::Round;
use crate::chance::number_in;
use crate::world::Process;

pub async fn run(round: &Round) -> Result<()> {
    let (path, flock) = (&round.path("counter"), fastrand::bool());
    let (holders, synced) = (Mutex::new(Vec::<(u64, Process)>::new()), Mutex::new(0));
    round.process().write(path, &0u64.to_le_bytes(), true).await?;
    let count = || async {
        let (process, turn) = (round.process(), round.world.next());
        let file = process.open(path, libc::O_RDWR).await?;
        process.call(("lock", path), file.lock(flock, LockMode::Exclusive)).await?;
        for (_, rival) in holders.lock().iter() {
            assert!(rival.has_died() || process.has_died(), "n{} and n{} hold {path}", rival.seat(), process.seat());
        }
        holders.lock().push((turn, process.clone()));
        let counted = async {
            let floor = *synced.lock();
            let count = number_in(&process.call(("read", path), file.read()).await?);
            assert!(count >= floor || process.has_died(), "{path} shows {count} after {floor} was synced");
            round.rest().await;
            process.call(("write", path, count + 1), file.write(0, &(count + 1).to_le_bytes())).await?;
            process.call(("fsync", path), file.sync()).await?;
            let before = std::mem::replace(&mut *synced.lock(), count + 1);
            assert!(before <= count || process.has_died(), "{} was synced in {path} after {before}", count + 1);
            *synced.lock() = before.max(count + 1);
            Ok(())
        };
        let counted: Result<()> = counted.await;
        holders.lock().retain(|holder| holder.0 != turn);
        if fastrand::bool() {
            process.call(("unlock", path), file.lock(flock, LockMode::Unlock)).await?;
        }
        process.call(("close", path), file.close()).await.and(counted)
    };
    round.crowd(6, count).await;
    Ok(())
}
