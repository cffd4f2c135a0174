//! The wire decoder. The first byte picks a request or its reply, and whatever decodes must survive a round trip.
#![no_main]

use ifs_proto::Result;
use ifs_proto::codec::{decode, encode};
use ifs_proto::messages::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(value) = decode::<T>(bytes) {
        let encoded = encode(&value).unwrap();
        assert_eq!(encode(&decode::<T>(&encoded).unwrap()).unwrap(), encoded);
    }
}

macro_rules! decoders {
    ($($request:ty),*) => { &[$(round_trip::<$request>, round_trip::<Result<<$request as Rpc>::Reply>>),*] };
}

const DECODERS: &[fn(&[u8])] = decoders![
    Join,
    Heartbeat,
    Announce,
    Propose,
    Append,
    Load,
    Read,
    Transact,
    Resolve,
    Recall,
    Release,
    Blocker,
    Locate,
    Fetch,
    FetchPart,
    FetchMany,
    Alive,
    JoinReaders,
    Put,
    Free,
    Hold,
    Repair,
    Rehint,
    Prefetch,
    ImportName,
    ListSource
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    round_trip::<Header>(input);
    if let [kind, bytes @ ..] = input {
        DECODERS[usize::from(*kind) % DECODERS.len()](bytes);
    }
});
