//! Carries many requests at once over one stream of bytes. Each frame follows its length and a number, which its reply
//! repeats.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::Poll;

use bytes::{BufMut, Bytes};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ifs_proto::limits::MAX_MESSAGE_BYTES;
use ifs_proto::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::busy_poll::BusyPoll;
use super::transport::{Frame, Inbox};
use crate::runtime::JobSupervisor;

/// The most frames that are sent with one call.
const BATCH: usize = 32;

type Numbered = (u64, Frame);

/// The asking end of a stream.
pub struct Channel {
    outgoing: mpsc::UnboundedSender<(Frame, oneshot::Sender<Bytes>)>,
}

impl Channel {
    /// Also gives the work that carries the requests. That ends when the stream fails, or when the channel has been dropped.
    pub fn open(
        stream: impl AsyncRead + AsyncWrite,
        busy_poll: Arc<BusyPoll>,
    ) -> (Arc<Self>, impl Future<Output = io::Result<()>>) {
        let (outgoing, mut queue) = mpsc::unbounded_channel();
        let work = async move {
            let (mut reader, mut writer) = tokio::io::split(stream);
            let waiting = Mutex::new(FxHashMap::<u64, oneshot::Sender<Bytes>>::default());
            let send = async {
                let (mut batch, mut numbers) = (Vec::new(), 0..);
                while queue.recv_many(&mut batch, BATCH).await > 0 {
                    let enter = |((frame, reply), number)| {
                        waiting.lock().insert(number, reply);
                        (number, frame)
                    };
                    let frames = Vec::from_iter(batch.drain(..).zip(&mut numbers).map(enter));
                    write(&mut writer, &frames, &busy_poll).await?;
                }
                Ok(())
            };
            let receive = async {
                loop {
                    let (number, frame) = read(&mut reader, &busy_poll).await?;
                    let _ = waiting.lock().remove(&number).map(|reply| reply.send(frame));
                }
            };
            tokio::select! {
                biased;
                ended = send => ended,
                ended = receive => ended,
            }
        };
        (Arc::new(Self { outgoing }), work)
    }

    pub async fn exchange(self: Arc<Self>, frame: Frame) -> Result<Bytes> {
        let (reply, replied) = oneshot::channel();
        self.outgoing.send((frame, reply)).map_err(|_| Error::Unreachable)?;
        replied.await.map_err(|_| Error::Unreachable)
    }
}

/// Answers the requests on a stream until it ends. A reply that needs no wait is sent before the next request is read, so
/// its bytes are still in the processor's cache, and a slow reader holds up only itself.
pub async fn answer(
    stream: impl AsyncRead + AsyncWrite,
    inbox: Inbox,
    jobs: &JobSupervisor,
    busy_poll: &BusyPoll,
) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let next = |mut reader| async move { Some((read(&mut reader, busy_poll).await, reader)) };
    let (mut requests, mut later) = (Box::pin(futures_util::stream::unfold(reader, next)), FuturesUnordered::new());
    loop {
        let reply = tokio::select! {
            biased;
            Some(reply) = later.next() => Result::map_err(reply, io::Error::other)?,
            Some(request) = requests.next() => {
                let (number, frame) = request?;
                let mut reply = inbox(frame).reply;
                let Poll::Ready(frame) = std::future::poll_fn(|cx| Poll::Ready(reply.as_mut().poll(cx))).await else {
                    later.push(jobs.spawn("net.answer", async move { (number, reply.await) }));
                    continue;
                };
                jobs.count_finished("net.answer");
                (number, frame)
            }
        };
        write(&mut writer, &[reply], busy_poll).await?;
    }
}

async fn write(writer: &mut (impl AsyncWrite + Unpin), frames: &[Numbered], busy_poll: &BusyPoll) -> io::Result<()> {
    let prefix = |(number, [head, bulk]): &Numbered| [(head.len() + bulk.len()) as u64, *number].map(u64::to_le_bytes);
    let prefixes = Vec::from_iter(frames.iter().map(prefix));
    let parts = prefixes.iter().zip(frames).flat_map(|(prefix, (_, [head, bulk]))| [prefix.as_flattened(), head, bulk]);
    let mut parts = Vec::from_iter(parts.filter(|part| !part.is_empty()).map(IoSlice::new));
    frames.iter().for_each(|(_, [_, bulk])| busy_poll.note(bulk.len()));
    let mut rest = &mut parts[..];
    while !rest.is_empty() {
        match writer.write_vectored(rest).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    writer.flush().await
}

async fn read(reader: &mut (impl AsyncRead + Unpin), busy_poll: &BusyPoll) -> io::Result<(u64, Bytes)> {
    let (len, number) = (reader.read_u64_le().await? as usize, reader.read_u64_le().await?);
    if len > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = Vec::with_capacity(len).limit(len);
    while frame.has_remaining_mut() {
        if reader.read_buf(&mut frame).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    busy_poll.note(len);
    Ok((number, frame.into_inner().into()))
}
