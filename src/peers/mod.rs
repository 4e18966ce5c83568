//! Messages to and from other processes.

mod header;
mod member;

pub(crate) use member::{Exchange, Member, Message, Streams};
