//! Extent lists against an array that says where each byte comes from.

use std::collections::BTreeSet;
use std::ops::Range;

use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::{Body, Extent, Extents, Inode, InodeId, Layout, Patch, Segment, SegmentId, codec};
use proptest::collection::vec;
use proptest::prelude::*;

const SIZE: u64 = 2000;
type Bytes = Vec<Option<(SegmentId, u64)>>;

#[derive(Clone, Debug)]
enum Edit {
    Write { gaps_and_lens: Vec<(u64, u64)>, shift: u64 },
    Punch(Range<u64>),
}

fn range() -> impl Strategy<Value = Range<u64>> {
    (0..SIZE, prop_oneof![0..10u64, 0..SIZE / 3]).prop_map(|(start, len)| start..SIZE.min(start + len))
}

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let write = (vec((0..10u64, 1..15u64), 0..4), 0..SIZE / 2);
    let write = write.prop_map(|(gaps_and_lens, shift)| Edit::Write { gaps_and_lens, shift });
    vec(prop_oneof![3 => write, 1 => range().prop_map(Edit::Punch)], 0..20)
}

/// The ranges, stored one after another in one segment.
fn stored(ranges: impl Iterator<Item = Range<u64>>, id: SegmentId) -> Layout {
    let (mut extents, mut at) = (Vec::new(), 0);
    for range in ranges {
        extents.push(Extent { offset: range.start, len: range.end - range.start, segment: id, at });
        at += range.end - range.start;
    }
    Layout::new(extents, vec![Segment { id, len: at, holders: Default::default(), backing: None }])
}

fn bytes(extents: impl IntoIterator<Item = Extent>) -> Bytes {
    let mut bytes = vec![None; SIZE as usize];
    for extent in extents {
        (0..extent.len).for_each(|at| bytes[(extent.offset + at) as usize] = Some((extent.segment, extent.at + at)));
    }
    bytes
}

/// Checks the list's invariants too.
fn shown(layout: &Layout) -> Bytes {
    assert!(layout.extents.iter().all(|extent| extent.len > 0));
    for pair in Vec::from_iter(layout.extents.iter()).windows(2) {
        assert!(pair[0].end() <= pair[1].offset && !{ pair[0] }.absorb(&pair[1]), "{pair:?}");
    }
    let named: BTreeSet<_> = layout.extents.iter().map(|extent| extent.segment).collect();
    let flat = Extents::new(layout.extents.iter().collect());
    let totals = |extents: &Extents| (extents.live_bytes(), extents.seams(), extents.sum());
    assert_eq!(totals(&layout.extents), totals(&flat));
    assert!(layout.segments.iter().map(|segment| segment.id).eq(named));
    bytes(layout.extents.iter())
}

/// Checks that the change arrives as it was made, at someone who has been sent the layout before it.
fn patched(before: &Layout, after: Layout) -> Layout {
    let [old, new] = [before, &after].map(|layout| Inode::new(0, 0, 0, Body::File(layout.clone()), 0));
    if let Some(patch) = Patch::between(&old, &new) {
        let sent = codec::decode(&codec::encode(&old).unwrap()).unwrap();
        assert!(patch.fits(&sent) && (old == new || !patch.fits(&new)));
        assert_eq!(patch.apply(&sent), new);
    }
    after
}

/// Either nothing, or so many extents that the list becomes a tree.
fn start() -> impl Strategy<Value = Layout> {
    let long = || stored((0..SIZE / 4).map(|number| 4 * number..4 * number + 3), SegmentId(0));
    any::<bool>().prop_map(move |is_long| if is_long { long() } else { Layout::default() })
}

fn edited(mut layout: Layout, edits: &[Edit], first_segment: u64) -> Layout {
    let mut model = shown(&layout);
    for (id, edit) in (first_segment..).zip(edits) {
        match edit {
            Edit::Write { gaps_and_lens, shift } => {
                let ranges = gaps_and_lens.iter().scan(0, |end, (gap, len)| {
                    *end += gap + len;
                    Some(*end - len..*end)
                });
                let newer = stored(ranges, SegmentId(id));
                for (old, new) in model[*shift as usize..].iter_mut().zip(shown(&newer)) {
                    *old = new.or(*old);
                }
                layout = patched(&layout, layout.overlay(&newer, *shift));
            }
            Edit::Punch(hole) => {
                model[hole.start as usize..hole.end as usize].fill(None);
                layout = patched(&layout, layout.punch(hole.clone()));
            }
        }
        assert_eq!(shown(&layout), model);
    }
    layout
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn edits_and_queries_agree_with_the_model(start in start(), edits in edits(), asked in range()) {
        let layout = edited(start, &edits, 1);
        let model = shown(&layout);
        let within: Bytes = (0..).zip(&model).map(|(at, byte)| byte.filter(|_| asked.contains(&at))).collect();
        prop_assert_eq!(bytes(layout.slice(asked.clone())), within);
        prop_assert_eq!(layout.data_bytes(), model.iter().flatten().count() as u64);
        prop_assert_eq!(layout.end(), model.iter().rposition(Option::is_some).map_or(0, |last| last as u64 + 1));
        let hole = (asked.start..SIZE).find(|&at| model[at as usize].is_none()).unwrap_or(SIZE);
        prop_assert_eq!(layout.next_hole(asked.start), hole);
    }

    #[test]
    fn a_swap_spares_what_changed_during_the_copy(start in start(), before in edits(), copied in range(), during in edits()) {
        let layout = edited(start, &before, 1);
        let originals: Vec<_> = layout.slice(copied).collect();
        let copy = stored(originals.iter().map(Extent::range), SegmentId(100));
        let changed = edited(layout, &during, 200);
        let (was, now, new) = (bytes(originals.clone()), shown(&changed), shown(&copy));
        let wanted: Bytes = (0..now.len()).map(|at| if was[at] == now[at] { new[at] } else { now[at] }).collect();
        prop_assert_eq!(shown(&changed.swap(&originals, &copy)), wanted);
    }

    #[test]
    fn chunks_cover_an_extent_once(at in 0..4 * CHUNK_BYTES, len in 1..4 * CHUNK_BYTES, aligned: (bool, bool)) {
        let align = |bytes: u64, wanted| if wanted { bytes.next_multiple_of(CHUNK_BYTES) } else { bytes };
        let extent = Extent { offset: 5, len: align(len, aligned.0), segment: SegmentId(1), at: align(at, aligned.1) };
        let mut reached = extent.at;
        for (chunk, within) in extent.chunks(InodeId::ROOT) {
            prop_assert!(!within.is_empty() && within.end as u64 <= CHUNK_BYTES);
            prop_assert_eq!(u64::from(chunk.index) * CHUNK_BYTES + within.start as u64, reached);
            reached += within.len() as u64;
        }
        prop_assert_eq!(reached, extent.at + extent.len);
    }
}
