//! Sends changes to their owners: in one request if one node serves all their slots, and otherwise in two phases.
//!
//! Slots are prepared in ascending order, so changes wait for each other but never in a cycle. The last slot is not
//! prepared: applying its steps is the decision. If the sender dies, owners of intents ask that slot what it decided.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::messages::{Action, Found, Resolve, Transact};
use ifs_proto::{Error, InodeId, Leased, RequestId, Result, SharedInode, SlotId, Step, Update};

use super::Namespace;
use super::cache::Sequence;
use crate::cluster::FAILOVER_TIMEOUT;
use crate::runtime::clock::sleep;

/// A request id that may still be retried, which keeps its outcome records from being forgotten.
pub(super) struct Pending<'a> {
    namespace: &'a Namespace,
    id: RequestId,
    prepared: Vec<(SlotId, Vec<Leased>)>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        // Intents that were left unfinished need the outcome record, so their id is never retired.
        if self.prepared.is_empty() {
            self.namespace.pending.lock().remove(&self.id);
        }
    }
}

impl Namespace {
    /// Applies the steps, all or none. This node's kernel is not told, so it must have asked for the change or be
    /// unable to see it.
    pub async fn transact(&self, steps: Vec<Step>) -> Result<Found> {
        let action = Action::Apply { steps, decides: false };
        let Action::Apply { steps, .. } = &action else { unreachable!() };
        let (mut begun, me) = (None, self.cluster.me());
        if steps.iter().any(Step::may_free) {
            self.owner.queues.note_freeing();
        }
        loop {
            let routing = self.cluster.routing();
            if routing.me != me {
                return Err(Error::Fenced);
            }
            let server = routing.server(action.slot());
            let elsewhere =
                |step: &Step| step.guard().slot() != action.slot() && routing.server(step.guard().slot()) != server;
            let outcome = if steps.iter().any(elsewhere) {
                Box::pin(self.in_two_phases(steps.clone())).await
            } else if server == Some(routing.me) {
                self.owner.execute(RequestId { node: routing.me, serial: 0 }, None, &action).await
            } else {
                Box::pin(async { self.begin().send(action.clone(), &action.outdates()).await }).await
            };
            match outcome {
                Err(Error::Abandoned | Error::NotMine)
                    if begun.get_or_insert_with(|| self.cluster.runtime.stopwatch()).elapsed() < FAILOVER_TIMEOUT =>
                {
                    Box::pin(self.cluster.back_off(&routing)).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Applies the steps, and then has this node's kernel drop what they changed.
    pub async fn transact_and_invalidate(&self, steps: Vec<Step>) -> Result<Found> {
        let outdated: Vec<_> = steps.iter().flat_map(Step::outdates).collect();
        let found = self.transact(steps).await?;
        self.invalidate(&outdated, &[]).await;
        Ok(found)
    }

    /// Applies one update, and returns the inode as it is afterwards.
    pub async fn update(&self, id: InodeId, update: Update) -> Result<SharedInode> {
        match self.transact(vec![Step::Update(id, update)]).await?.inode(id) {
            Some(inode) => Ok(inode.clone()),
            None => self.inode(id).await,
        }
    }

    pub(super) fn begin(&self) -> Pending<'_> {
        let mut pending = self.pending.lock();
        let id = RequestId { node: self.cluster.me(), serial: self.next_sequence().0 };
        pending.insert(id);
        Pending { namespace: self, id, prepared: Vec::new() }
    }

    /// Runs as a task of its own, since it must reach its end even if the caller stops waiting.
    async fn in_two_phases(&self, steps: Vec<Step>) -> Result<Found> {
        let namespace = self.this.upgrade().ok_or(Error::Fenced)?;
        let task = self.cluster.runtime.jobs.spawn("namespace.two_phases", async move {
            let mut by_slot: BTreeMap<SlotId, Vec<Step>> = BTreeMap::new();
            steps.into_iter().for_each(|step| by_slot.entry(step.guard().slot()).or_default().push(step));
            let (decider, last) = by_slot.pop_last().ok_or(Error::Invalid)?;
            let mut pending = namespace.begin();
            for steps in by_slot.into_values() {
                pending.prepare(steps, decider).await?;
            }
            pending.decide(last).await
        });
        self.cluster.runtime.within(FAILOVER_TIMEOUT, task).await.ok_or(Error::Unreachable)??
    }
}

impl Pending<'_> {
    /// Sends one action, and then brings this node's cache in line with it.
    async fn send(&self, action: Action, outdated: &[Leased]) -> Result<Found> {
        let namespace = self.namespace;
        let (slot, earlier) = (action.slot(), namespace.cluster.routing());
        if earlier.me != self.id.node {
            return Err(Error::Fenced);
        }
        let floor =
            namespace.pending.lock().range(RequestId { serial: 0, ..self.id }..).next().unwrap_or(&self.id).serial;
        let sent = async {
            // This must come after the floor was read. The owner forgets outcomes below the floor, so the backup must
            // first have the ends of their intents.
            if !earlier.serves(slot) {
                namespace.slots.wait_for_backup().await?;
            }
            namespace.slots.call(slot, &Transact { id: self.id, floor, action }).await
        };
        let mut outcome = self.mark_retryable(sent.await).await;
        let (mut cache, now) = (namespace.cache.lock(), namespace.next_sequence());
        outcome.iter_mut().for_each(|found| cache.apply_patches(found));
        match &outcome {
            Ok(found) if namespace.may_keep(&earlier, slot) => {
                cache.replace(outdated, found, Sequence(self.id.serial), now)
            }
            _ => outdated.iter().for_each(|key| cache.outdate(key, now)),
        }
        outcome.inspect(|found| namespace.pin_orphans(&mut cache, found))
    }

    /// Turns an error into `Unreachable` if the request may have got through, and a later attempt may get an answer.
    async fn mark_retryable<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(Error::NotMine) => Err(Error::Unreachable),
            // The node is cut off, but may get its lease back, and must then finish what it has prepared.
            Err(Error::Fenced) if !self.prepared.is_empty() && self.namespace.cluster.me() == self.id.node => {
                sleep(Duration::from_millis(100)).await;
                Err(Error::Unreachable)
            }
            outcome => outcome,
        }
    }

    /// Prepares steps that are all of one slot. A failure undoes all that was prepared.
    pub async fn prepare(&mut self, steps: Vec<Step>, decider: SlotId) -> Result<()> {
        let action = Action::Prepare { steps, decider, first: self.prepared.is_empty() };
        let outdated = action.outdates();
        self.prepared.push((action.slot(), outdated.clone()));
        let outcome = self.send(action, &outdated).await;
        if outcome.is_err() {
            self.finish(false).await?;
        }
        outcome.map(drop)
    }

    /// Applies the last slot's steps, which decides the whole change, and then finishes the prepared slots accordingly.
    pub async fn decide(mut self, steps: Vec<Step>) -> Result<Found> {
        let action = Action::Apply { steps, decides: true };
        let resolve = Resolve { id: self.id, decider: action.slot() };
        let outdated = action.outdates();
        let mut outcome = self.send(action, &outdated).await;
        while outcome.as_ref().is_err_and(|error| *error == Error::Unreachable) {
            outcome = match self.mark_retryable(self.namespace.slots.call(resolve.decider, &resolve).await).await {
                Ok(true) => Ok(Found::default()),
                Ok(false) => Err(Error::Abandoned),
                Err(error) => Err(error),
            };
        }
        if outcome.as_ref().is_err_and(|error| *error == Error::Fenced) {
            return outcome;
        }
        let finished = self.finish(outcome.is_ok()).await?;
        let mut found = outcome?;
        found.inodes.extend(finished.into_iter().flat_map(|found| found.inodes));
        Ok(found)
    }

    async fn finish(&mut self, commit: bool) -> Result<Vec<Found>> {
        let finishes = self.prepared.iter().map(|(slot, outdated)| async {
            loop {
                match self.send(Action::Finish { slot: *slot, commit }, outdated).await {
                    Err(Error::Unreachable) => {}
                    outcome => return outcome,
                }
            }
        });
        let finished = join_all(finishes).await.into_iter().collect::<Result<_>>()?;
        self.prepared.clear();
        Ok(finished)
    }
}
