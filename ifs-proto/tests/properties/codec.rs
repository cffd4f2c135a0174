//! The wire decoder on arbitrary and on damaged bytes: no panic, and no allocation that the input does not pay for.

use std::sync::Arc;

use ifs_proto::codec::{decode, encode};
use ifs_proto::messages::*;
use ifs_proto::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

const MAX_ALLOCATED_BYTES: u64 = 16 << 20;

fn decode_as_everything(bytes: &[u8]) {
    macro_rules! each {
        ($($request:ty),*) => {$(
            let allocated = allocation_counter::measure(|| {
                drop(decode::<$request>(bytes));
                drop(decode::<Result<<$request as Rpc>::Reply>>(bytes));
            });
            assert!(allocated.bytes_max < MAX_ALLOCATED_BYTES, "{} took {allocated:?}", stringify!($request));
        )*};
    }
    each!(Join, Heartbeat, Propose, Append, Load, Read, Transact, Resolve, Recall, Release, Blocker, Locate);
    each!(Fetch, FetchPart, FetchMany, JoinReaders, Put, Free, Hold, Repair, Prefetch, ImportName, ListSource);
}

fn changes() -> Vec<Change> {
    let layout = Layout::backed(SegmentId(3), 5, Backing::Inline(b"bytes"[..].into()));
    let mut inode = Inode::new(0o100644, 1, 2, Body::File(layout), 1 << 60);
    inode.extra_mut().xattrs.insert(b"user.a"[..].into(), b"value"[..].into());
    inode.extra_mut().hints.placement = Some(Placement::With("group".into()));
    inode.extra_mut().origin = Some(Origin { root_path: Some("/data".into()), ..Origin::default() });
    let mut changes = vec![
        Change::Inode(InodeId(7), Some(SharedInode::new(inode))),
        Change::Entry(PartId::default(), b"name"[..].into(), Some(Entry { inode: InodeId(7), kind: 0o100000 })),
    ];
    changes.push(intent(changes.clone()));
    changes
}

fn intent(changes: Vec<Change>) -> Change {
    let intent = Intent { changes, guards: Vec::new(), decider: SlotId(0), is_split: false };
    Change::Intent(RequestId::default(), SlotId(0), Some(Arc::new(intent)))
}

fn messages() -> Vec<Vec<u8>> {
    let update = Update::Xattr { name: b"user.a"[..].into(), value: None, flags: 0 };
    let action = Action::Apply { steps: vec![Step::Update(InodeId(7), update)], decides: true };
    let encoded = [
        encode(&Append { since: Epoch(3), batch: 4, changes: changes() }),
        encode(&Transact { id: RequestId::default(), floor: 1, action }),
        encode(&Join { profile: crate::view::profile(1), store: None }),
        encode(&Err::<(), _>(Error::failed("cause"))),
    ];
    encoded.into_iter().map(Result::unwrap).collect()
}

/// Any byte, or a length of up to 64 bits.
fn damage() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![vec(any::<u8>(), 0..3), (0..64u32).prop_map(|bits| encode(&(u64::MAX >> bits)).unwrap())]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn arbitrary_bytes_are_harmless(bytes in vec(prop_oneof![0..4u8, any::<u8>()], 0..200)) {
        decode_as_everything(&bytes);
    }

    #[test]
    fn damaged_messages_are_harmless(
        mut bytes in prop::sample::select(messages()),
        damages in vec((any::<Index>(), damage()), 1..4),
    ) {
        for (at, damage) in damages {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, damage);
        }
        decode_as_everything(&bytes);
    }
}

#[test]
fn a_huge_length_anywhere_allocates_nothing_huge() {
    for message in messages() {
        for at in 0..message.len() {
            decode_as_everything(&[&message[..at], &encode(&(1u64 << 29)).unwrap(), &message[at + 1..]].concat());
        }
    }
}

#[test]
fn records_survive_and_no_prefix_of_them_decodes() {
    let bytes = encode(&changes()).unwrap();
    assert_eq!(decode::<Vec<Change>>(&bytes), Ok(changes()));
    assert!((0..bytes.len()).all(|len| decode::<Vec<Change>>(&bytes[..len]).is_err()));
}

#[test]
fn intents_nested_without_end_are_refused() {
    let one = encode(&vec![intent(Vec::new())]).unwrap();
    // All but its empty changes, its guards and its decider.
    let opening = &one[..one.len() - 3];
    assert!(decode::<Vec<Change>>(&opening.repeat(100_000)).is_err());
}

#[test]
fn extents_that_no_file_can_have_are_refused() {
    let decoded = |list: &[(u64, u64)]| {
        let extents = list.iter().map(|&(offset, len)| Extent { offset, len, segment: SegmentId(1), at: 0 });
        decode::<Extents>(&encode(&Vec::from_iter(extents)).unwrap())
    };
    assert_eq!(decoded(&[(0, 1), (1, 2)]).unwrap().len(), 2);
    for wrong in [&[(0, 0)][..], &[(u64::MAX, 1)], &[(0, 2), (1, 1)], &[(5, 1), (0, 1)]] {
        assert!(decoded(wrong).is_err(), "{wrong:?}");
    }
}
