//! Watching a group, and ending it, from other threads than the one that makes its calls.

use std::fmt;
use std::sync::{Arc, Weak};

use super::Group;
use crate::error::{Error, Result};
use crate::peers::Member;

/// Lets any thread see whether a [`Group`] has failed, and abort it, also while a call blocks in it. It does not keep the group.
///
/// ```
/// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
/// # two_ranks(|_, group| Ok(assert!(group.recv_new::<u8>(0).is_err())), |_, group| {
/// let watchdog = group.watchdog();
/// watchdog.check()?;
/// let elsewhere = watchdog.clone();
/// std::thread::spawn(move || elsewhere.abort());
/// assert!(group.recv_new::<u8>(1).is_err()); // rank 1 sends nothing
/// assert!(watchdog.check().is_err());
/// # Ok(()) });
/// ```
#[derive(Clone)]
pub struct Watchdog(Weak<Member>);

impl Group {
    /// A [`Watchdog`] for this member.
    pub fn watchdog(&self) -> Watchdog {
        Watchdog(Arc::downgrade(&self.member))
    }
}

impl Watchdog {
    /// Looks for a failure of a queued call, of a graph's launch or of another member. It calls no driver.
    ///
    /// # Errors
    /// [`Error::GroupEnded`], every time once the group has ended, until it is dropped.
    pub fn check(&self) -> Result<()> {
        (self.0.upgrade()).map_or(Ok(()), |member| member.check_not_ended())
    }

    /// As [`Group::abort`]. A call that blocks then fails, and so does every kernel that waits for another member.
    pub fn abort(&self) {
        if let Some(member) = self.0.upgrade() {
            member.end(Error::CallCancelled {});
        }
    }
}

impl fmt::Debug for Watchdog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watchdog").finish_non_exhaustive()
    }
}
