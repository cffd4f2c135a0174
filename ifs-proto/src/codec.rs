//! The only place that knows the wire encoding.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MAX_MESSAGE_BYTES;
use crate::{Error, Result};

/// bincode counts integers at their full width, which is at most eight times their size on the wire.
const DECODED_BYTES: usize = 8 * MAX_MESSAGE_BYTES;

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

/// Returns the value and how many bytes it took.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize)> {
    let config = bincode::config::standard().with_limit::<DECODED_BYTES>();
    bincode::serde::decode_from_slice(bytes, config).map_err(Error::failed)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(decode_prefix(bytes)?.0)
}
