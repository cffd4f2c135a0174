//! The launcher's messages: the JSON lines between `ifs run`, the supervisor and the nodes, and the frames between a task
//! and its caller, which are also acted on. Whatever decodes must survive a round trip.
#![no_main]

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use ifs_launch::json_lines::{receive, send};
use ifs_launch::protocol::{Assignment, Event, Instruction, Order, Report, Request};
use ifs_launch::task::{Target, Task};
use ifs_launch::task_link::{Frame, Link, Streams, WINDOW_BYTES};
use ifs_proto::codec::{decode, encode};
use ifs_proto::history::Rerun;
use serde::Serialize;
use serde::de::DeserializeOwned;

fn lines<T: Serialize + DeserializeOwned>(mut bytes: &[u8]) {
    while let Ok(Some(message)) = receive::<T>(&mut bytes) {
        let mut line = Vec::new();
        send(&mut line, &message).unwrap();
        let mut rest = &line[..];
        let again = receive::<T>(&mut rest).unwrap().unwrap();
        assert!(rest.is_empty());
        assert_eq!(serde_json::to_value(again).unwrap(), serde_json::to_value(message).unwrap());
    }
}

/// Gives a link on which these bytes have arrived, and whose other end has gone.
fn link_with(bytes: &[u8]) -> Link {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes).unwrap();
    sender.shutdown(Shutdown::Both).unwrap();
    Link::new(receiver).unwrap()
}

fn frames(bytes: &[u8]) {
    let link = link_with(bytes);
    let mut streams = Streams::new(link.clone());
    streams.add_sink(0, |_| Ok(()));
    streams.add_source(1, 0, |_| None).unwrap();
    streams.add_source(2, WINDOW_BYTES, |buffer| Some(buffer.len())).unwrap();
    while let Ok((frame, _)) = link.receive() {
        let encoded = encode(&frame).unwrap();
        assert_eq!(encode(&decode::<Frame>(&encoded).unwrap()).unwrap(), encoded);
        match streams.take(frame).unwrap() {
            Some(Frame::Exit(exit)) => _ = exit.end.status(),
            Some(Frame::Start(start)) => _ = start.inherited.environment(start.env),
            _ => (),
        }
    }
    streams.stop_sources();
    streams.finish().unwrap();
}

const LINES: [fn(&[u8]); 8] = [
    lines::<Request>,
    lines::<Order>,
    lines::<Event>,
    lines::<Assignment>,
    lines::<Instruction>,
    lines::<Report>,
    lines::<Target>,
    lines::<Task>,
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'F', bytes @ ..] => frames(bytes),
    [b'R', bytes @ ..] => _ = link_with(bytes).receive_message::<Rerun>(),
    _ => LINES.iter().for_each(|read| read(input)),
});
