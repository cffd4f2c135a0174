//! Sends the answers that several kinds of request share.

use fuser::{Errno, Generation, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyXattr};
use ifs_daemon::vfs::Attr;

use crate::convert::file_attr;

pub fn empty(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

pub fn entry(reply: ReplyEntry, attr: Attr) {
    reply.entry_with_ttls(&attr.ttl, &attr.name_ttl, &file_attr(&attr), Generation(0));
}

pub fn attributes(reply: ReplyAttr, attr: Attr) {
    reply.attr(&attr.ttl, &file_attr(&attr));
}

pub fn xattr(room: u32) -> impl FnOnce(ReplyXattr, Vec<u8>) {
    move |reply, value| match room {
        0 => reply.size(value.len() as u32),
        _ if value.len() > room as usize => reply.error(Errno::ERANGE),
        _ => reply.data(&value),
    }
}
