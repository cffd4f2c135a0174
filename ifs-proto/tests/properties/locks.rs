//! Lock ranges against a table of each owner's mode on each byte.

use std::collections::BTreeMap;

use ifs_proto::{Lock, LockMode, NodeId};
use proptest::collection::vec;
use proptest::prelude::*;

/// The last stands for every byte from there on.
const BYTES: u64 = 12;
type Table = BTreeMap<(NodeId, u64, bool, u64), LockMode>;

fn lock() -> impl Strategy<Value = Lock> {
    let mode = prop::sample::select(&[LockMode::Shared, LockMode::Exclusive, LockMode::Unlock][..]);
    (1..3u32, 0..2u64, prop::bool::weighted(0.1), mode, 0..BYTES, 0..BYTES).prop_map(
        |(node, owner, flock, mode, a, b)| {
            let last = if a.max(b) == BYTES - 1 { u64::MAX } else { a.max(b) };
            Lock { node: NodeId(node), owner, flock, mode, first: a.min(b), last, pid: 0 }
        },
    )
}

fn cells(lock: &Lock) -> impl Iterator<Item = (NodeId, u64, bool, u64)> {
    (lock.first..=lock.last.min(BYTES - 1)).map(|byte| (lock.node, lock.owner, lock.flock, byte))
}

fn refuses(table: &Table, wanted: &Lock) -> bool {
    wanted.mode != LockMode::Unlock
        && table.iter().any(|(&(node, owner, flock, byte), &mode)| {
            (node, owner) != (wanted.node, wanted.owner)
                && flock == wanted.flock
                && (wanted.first..=wanted.last).contains(&byte)
                && (mode, wanted.mode) != (LockMode::Shared, LockMode::Shared)
        })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn locks_split_merge_and_exclude_as_in_the_model(requests in vec(lock(), 0..60)) {
        let (mut held, mut table) = (Vec::<Lock>::new(), Table::new());
        for wanted in requests {
            let refused = refuses(&table, &wanted);
            prop_assert_eq!(held.iter().any(|lock| lock.blocks(&wanted)), refused);
            if refused {
                continue;
            }
            held = wanted.applied_to(held.into_iter());
            table.extend(cells(&wanted).map(|cell| (cell, wanted.mode)));
            table.retain(|_, mode| *mode != LockMode::Unlock);
            let mut shown: Vec<_> = held.iter().flat_map(|lock| cells(lock).map(|cell| (cell, lock.mode))).collect();
            shown.sort_by_key(|cell| cell.0);
            prop_assert_eq!(shown, Vec::from_iter(table.clone()));
            let starts_run = |(&(node, owner, flock, byte), mode): (&(_, _, _, u64), _)| {
                table.get(&(node, owner, flock, byte.wrapping_sub(1))) != Some(mode)
            };
            prop_assert_eq!(held.len(), table.iter().filter(|&cell| starts_run(cell)).count());
        }
    }
}
