//! Putting many inodes' progress on record with few messages.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use ifs_proto::{Error, InodeId, OriginUpdate, Result, SharedInode, Step, Update};

use crate::namespace::Namespace;

const BATCH: usize = 256;
const BATCHES_AT_ONCE: usize = 16;

/// Gives each inode as it is after its update, in order. Once this returns, the records survive this node.
pub async fn update_all(namespace: &Namespace, updates: Vec<(InodeId, OriginUpdate)>) -> Vec<Result<SharedInode>> {
    let groups = namespace.slots.by_server(updates.into_iter().enumerate(), |update| update.1.0.slot());
    let batches: Vec<_> =
        groups.values().flat_map(|group| group.chunks(BATCH)).map(|batch| update_batch(namespace, batch)).collect();
    let mut outcomes = stream::iter(batches).buffer_unordered(BATCHES_AT_ONCE).concat().await;
    outcomes.sort_unstable_by_key(|outcome| outcome.0);
    let backed_up = namespace.slots.wait_for_backup().await;
    outcomes.into_iter().map(|outcome| backed_up.clone().and(outcome.1)).collect()
}

async fn update_batch(
    namespace: &Namespace,
    batch: &[(usize, (InodeId, OriginUpdate))],
) -> Vec<(usize, Result<SharedInode>)> {
    let steps = batch.iter().map(|(_, (id, update))| Step::Update(*id, Update::Origin(update.clone())));
    let found = &namespace.transact(steps.collect()).await;
    let outcomes = batch.iter().map(|(at, (id, update))| async move {
        let outcome = match found.as_ref().map(|found| found.inode(*id)) {
            Ok(Some(inode)) => Ok(inode.clone()),
            Ok(None) => namespace.inode(*id).await,
            // One inode that has gone has kept the whole batch from taking effect.
            Err(Error::Stale | Error::Conflict) => namespace.update(*id, Update::Origin(update.clone())).await,
            Err(error) => Err(error.clone()),
        };
        (*at, outcome)
    });
    join_all(outcomes).await
}
