//! The only place that knows the wire encoding.

use std::cell::Cell;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use smallvec::{Array, SmallVec};

use crate::limits::MAX_MESSAGE_BYTES;
use crate::{Error, Result};

/// bincode counts integers at their full width, which is at most eight times their size on the wire.
const WIDENING: usize = 8;
/// bincode allocates a string at the length that it claims, up to the limit, so short input gets a low one.
const SHORT_BYTES: usize = 1 << 20;

pub fn encode_into<T: Serialize>(value: &T, out: &mut Vec<u8>) -> Result<()> {
    bincode::serde::encode_into_std_write(value, out, bincode::config::standard()).map_err(Error::failed)?;
    if out.len() > MAX_MESSAGE_BYTES {
        return Err(Error::Failed(format!("a message of {} bytes is past the limit", out.len())));
    }
    Ok(())
}

pub fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    encode_into(value, &mut out)?;
    Ok(out)
}

/// Encodes the value after its length, which takes four bytes with the lowest first.
pub fn encode_framed<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    encode_into(value, &mut bytes)?;
    let length = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

/// Returns the value and how many bytes it took.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize)> {
    let config = bincode::config::standard();
    let decoded = if bytes.len() <= SHORT_BYTES {
        bincode::serde::decode_from_slice(bytes, config.with_limit::<{ WIDENING * SHORT_BYTES }>())
    } else {
        bincode::serde::decode_from_slice(bytes, config.with_limit::<{ WIDENING * MAX_MESSAGE_BYTES }>())
    };
    decoded.map_err(Error::failed)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(decode_prefix(bytes)?.0)
}

/// Unlike `SmallVec`'s own decoder, this does not allocate whatever length the input claims.
pub(crate) fn small_list<'de, D: Deserializer<'de>, A: Array<Item: Deserialize<'de>>>(
    input: D,
) -> Result<SmallVec<A>, D::Error> {
    Vec::deserialize(input).map(snug)
}

/// Makes a list with no spare room, which is inline if the items fit.
pub(crate) fn snug<A: Array>(items: Vec<A::Item>) -> SmallVec<A> {
    let mut list = SmallVec::from_vec(items);
    list.shrink_to_fit();
    list
}

/// Decodes a field whose type can hold the field again. No real record nests so, and a forged one would overflow the
/// stack.
pub(crate) fn unnested<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
    if INSIDE.replace(true) {
        return Err(D::Error::custom("a record holds another of its kind"));
    }
    let value = T::deserialize(input);
    INSIDE.set(false);
    value
}
