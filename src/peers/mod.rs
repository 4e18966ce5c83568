//! Messages and collectives between processes.
//!
//! Members on one host find each other through Unix sockets (`rendezvous`), and over those exchange
//! memory and probe it (`setup`). Members on different hosts are introduced by the ticket's maker (`network`).
//!
//! A call is first agreed on with its peers (`agreement`), and then runs as a schedule (`messages`,
//! `collectives`): a sender fills an *outbox* of its own, chunk by chunk, and its receivers empty that.
//! The hosts tell each other how far those copies have got (`signals`), so no stream waits for another
//! process. Where no outbox joins two members, NCCL carries the bytes (`nccl_rank`, `nccl_run`). The members then compare
//! checksums (`comparing`), and take another way from then on if those differ (`fallback`).
//!
//! A queued or captured call is one kernel instead (`kernels`), whose channels lie behind the outboxes.

mod agreement;
mod arguments;
mod blame;
mod calls;
mod collectives;
mod comparing;
mod fallback;
mod handover;
mod header;
mod invitation;
mod joining;
mod kernels;
mod lane;
mod links;
mod listening;
mod member;
mod mesh;
mod messages;
mod nccl_rank;
mod nccl_run;
mod network;
mod outbox;
mod pages;
mod programs;
mod rendezvous;
mod setup;
mod signals;
mod sockets;
mod test_bytes;

pub(crate) use arguments::RankArguments;
pub(crate) use calls::{CallContext, Caller};
pub(crate) use collectives::Agreed;
pub(crate) use handover::decide_on_handover;
pub(crate) use header::{ElementTypes, Signature};
pub(crate) use invitation::Invitation;
pub(crate) use kernels::{GroupKernels, QueuedMessage};
pub(crate) use lane::Lane;
pub(crate) use listening::{Announcement, Cancellation};
pub(crate) use member::Member;
pub(crate) use network::Addresses;
