//! The choice of copies for a chain of tasks.

use ifs_proto::protect::{Link, Risk};
use proptest::prelude::*;

proptest! {
    #[test]
    fn no_other_choice_is_faster(
        links in prop::collection::vec((0.01..500.0, 0.0..200.0), 0..11),
        mtbf in 100.0..100_000.0,
    ) {
        let (chain, risk) = (Vec::from_iter(links.into_iter().map(|(work, copy)| Link { work, copy })), Risk { mtbf, failover: 7.0 });
        let choice = |bits: u32| Vec::from_iter((0..chain.len()).map(|at| bits & 1 << at != 0));
        let times = (0..1 << chain.len()).map(|bits| risk.expected_time(&chain, &choice(bits)));
        let (least, chosen) = (times.fold(f64::INFINITY, f64::min), risk.expected_time(&chain, &risk.best_copies(&chain)));
        prop_assert!(chosen <= least * (1.0 + 1e-9), "{chosen} > {least}");
    }

    #[test]
    fn deciding_task_by_task_comes_close_on_an_even_chain(work in 1.0..100.0, copy in 0.01..50.0, mtbf in 2000.0..1e6) {
        let (link, risk, mut exposed) = (Link { work, copy }, Risk { mtbf, failover: 7.0 }, 0.0);
        let decide = |_| {
            exposed += work;
            let is_copied = risk.is_worth_copying(exposed, link);
            exposed = if is_copied { 0.0 } else { exposed };
            is_copied
        };
        let (chain, copies) = ([link; 200], Vec::from_iter((0..200).map(decide)));
        let ratio = risk.expected_time(&chain, &copies) / risk.expected_time(&chain, &risk.best_copies(&chain));
        prop_assert!(ratio < 1.07, "{ratio}");
    }
}
