//! What the host can read of the GPUs' comparisons of checksums, without asking the driver.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::driver::checksum_arguments::LedgerWord;
use crate::error::Error;

/// The host's view of all of an instance's ledgers. Fences hold only the view, since they must not keep the instance alive.
#[derive(Default)]
pub(crate) struct LedgerView {
    /// The alarm's address, for as long as the ledgers are allocated.
    alarm: parking_lot::RwLock<Option<u64>>,
}

/// Puts a difference on a link, which it is given by number, into words.
pub(crate) type Blame = Arc<dyn Fn(usize) -> Error + Send + Sync>;

#[derive(Clone)]
enum Last {
    Number(u64),
    /// Each launch of a caller's graph makes one more, so this is `u64::MAX` until the graph is gone.
    OfAGraph(Arc<AtomicU64>),
}

/// Consecutive comparisons in one ledger: a job's only one, or those of a graph's launches. A ledger that has had a difference
/// goes to no other job, so its words stay true for these.
pub(crate) struct Comparisons {
    view: Arc<LedgerView>,
    ledger: u64,
    first: u64,
    last: Last,
    blame: Blame,
    failure: OnceLock<Error>,
}

impl LedgerView {
    /// # Safety
    /// The alarm, and every word that is asked for, is aligned host memory until [`LedgerView::detach`].
    pub unsafe fn attach(&self, alarm: u64) {
        *self.alarm.write() = Some(alarm);
    }

    /// From now on every word reads as zero.
    pub fn detach(&self) {
        *self.alarm.write() = None;
    }

    fn with_word<R: Default>(
        &self,
        address: Option<u64>,
        access: impl FnOnce(&AtomicU64) -> R,
    ) -> R {
        let guard = self.alarm.read();
        guard.map_or_else(R::default, |alarm| {
            let word = std::ptr::with_exposed_provenance_mut(address.unwrap_or(alarm) as usize);
            // SAFETY: as was promised to `attach`, and the lock is held. Anyone may change an atomic.
            access(unsafe { AtomicU64::from_ptr(word) })
        })
    }

    pub fn load(&self, address: u64) -> u64 {
        self.with_word(Some(address), |word| word.load(Ordering::Acquire))
    }

    pub fn store(&self, address: u64, value: u64) {
        self.with_word(Some(address), |word| word.store(value, Ordering::Release));
    }

    pub fn word_of(&self, ledger: u64, word: LedgerWord) -> u64 {
        self.load(ledger + 8 * word as u64)
    }

    fn has_alarm(&self) -> bool {
        self.with_word(None, |word| word.load(Ordering::Acquire) != 0)
    }
}

impl Comparisons {
    /// The one with this `number`, or for a graph all from that one on.
    pub fn new(
        (view, ledger): (&Arc<LedgerView>, u64),
        number: u64,
        is_of_a_graph: bool,
        blame: &Blame,
    ) -> Arc<Self> {
        Arc::new(Self {
            view: view.clone(),
            ledger,
            first: number,
            last: match is_of_a_graph {
                true => Last::OfAGraph(Arc::new(u64::MAX.into())),
                false => Last::Number(number),
            },
            blame: blame.clone(),
            failure: OnceLock::new(),
        })
    }

    /// Those of a graph's that come after the one with this number.
    pub fn after(&self, number: u64) -> Arc<Self> {
        Arc::new(Self {
            view: self.view.clone(),
            ledger: self.ledger,
            first: number + 1,
            last: self.last.clone(),
            blame: self.blame.clone(),
            failure: OnceLock::new(),
        })
    }

    fn word(&self, word: LedgerWord) -> u64 {
        self.view.word_of(self.ledger, word)
    }

    fn last(&self) -> u64 {
        match &self.last {
            Last::Number(number) => *number,
            Last::OfAGraph(number) => number.load(Ordering::Acquire),
        }
    }

    /// To be called once their graph is gone, and before their ledger goes to another job.
    pub fn end(&self) {
        if let Last::OfAGraph(last) = &self.last {
            last.store(self.word(LedgerWord::Comparisons), Ordering::Release);
        }
    }

    /// Whether any comparison of the instance's has ever found a difference.
    pub fn has_alarm(&self) -> bool {
        self.view.has_alarm()
    }

    /// The number of the latest that has been made.
    pub fn latest(&self) -> Option<u64> {
        Some(self.word(LedgerWord::Comparisons).min(self.last()))
            .filter(|&latest| latest >= self.first)
    }

    /// The number of the latest that has found a difference. One between two such counts as having found one too.
    pub fn latest_bad(&self) -> Option<u64> {
        let last_bad = self.word(LedgerWord::LastBad);
        (last_bad >= self.first && self.word(LedgerWord::FirstBad) <= self.last())
            .then_some(last_bad)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get().or_else(|| {
            self.latest_bad()?;
            let explain = || (self.blame)(self.word(LedgerWord::BadLink) as usize);
            Some(self.failure.get_or_init(explain))
        })
    }

    /// Whether all have been made, and none has found a difference.
    pub fn have_all_agreed(&self) -> bool {
        self.word(LedgerWord::Comparisons) >= self.last() && self.failure().is_none()
    }
}
