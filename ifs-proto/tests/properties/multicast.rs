//! Multicast routes are shallow, share the upload evenly, and never wait on each other.

use ifs_proto::multicast::route;
use ifs_proto::{ChunkId, InodeId, NodeId, SegmentId};
use proptest::collection::vec;
use proptest::prelude::*;

fn chunk(segment: u64, index: u32) -> ChunkId {
    ChunkId { inode: InodeId(9), segment: SegmentId(segment), index }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn readers_who_know_each_other_form_one_binary_tree(count in 1..48u32, segment: u64) {
        let (readers, chunk): (Vec<_>, _) = ((0..count).map(NodeId).collect(), chunk(segment, 0));
        let routes: Vec<_> = readers.iter().map(|&me| route(chunk, &readers, me)).collect();
        prop_assert_eq!(routes.iter().filter(|route| route.is_empty()).count(), 1);
        for (me, own) in readers.iter().zip(&routes) {
            prop_assert!(own.len() as u32 <= count.ilog2() && !own.contains(me));
            prop_assert!(routes.iter().filter(|route| route.first() == Some(me)).count() <= 2);
            if let Some((parent, above)) = own.split_first() {
                prop_assert_eq!(&routes[parent.0 as usize], above);
            }
        }
    }

    #[test]
    fn readers_who_know_different_others_form_no_cycle(known in vec(vec(0..16u32, 0..16), 16), segment: u64) {
        let routes: Vec<_> = (0..)
            .zip(known)
            .map(|(me, known)| route(chunk(segment, 0), &Vec::from_iter(known.into_iter().map(NodeId)), NodeId(me)))
            .collect();
        let mut served = [false; 16];
        for _ in 0..served.len() {
            served = std::array::from_fn(|me| routes[me].iter().all(|relay| served[relay.0 as usize]));
        }
        prop_assert_eq!(served, [true; 16]);
    }
}

#[test]
fn no_reader_uploads_more_than_one_copy() {
    let (readers, chunks, mut uploads): (Vec<_>, _, _) = ((0..32).map(NodeId).collect(), 8, [0; 32]);
    for index in 0..chunks {
        let parents = readers.iter().filter_map(|&me| route(chunk(1, index), &readers, me).first().copied());
        parents.for_each(|parent| uploads[parent.0 as usize] += 1);
    }
    assert!(uploads.iter().all(|&sent| sent <= chunks), "{uploads:?}");
}
