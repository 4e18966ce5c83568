//! What the host can read of the GPUs' comparisons of checksums, without asking the driver.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::failure_word::{FailureCount, FailureWord};
use crate::driver::checksum_arguments::{LedgerWord, row_offset};
use crate::error::Error;

/// The host's view of all of an instance's ledgers. Fences hold only the view, since they must not keep the instance alive.
#[derive(Default)]
pub(crate) struct LedgerView {
    /// The alarm's address, for as long as the ledgers are allocated.
    alarm: parking_lot::RwLock<Option<u64>>,
}

#[derive(Clone)]
pub(crate) struct LedgerOnHost {
    pub view: Arc<LedgerView>,
    pub address: u64,
    pub members: usize,
}

/// Is given the links whose ends differ, each as a sending member and a receiving one, and puts the first into words.
pub(crate) type Blame = Arc<dyn Fn(&[[usize; 2]]) -> Error + Send + Sync>;

/// The links whose ends differ, by the members' rows. One that has no row is taken to agree.
pub(crate) fn bad_links(rows: &[Option<Vec<u64>>]) -> impl Iterator<Item = [usize; 2]> {
    let members = rows.len();
    let differs = move |&[from, to]: &[usize; 2]| match (&rows[from], &rows[to]) {
        (Some(sender), Some(receiver)) => sender[to] != receiver[members + from],
        _ => false,
    };
    (0..members * members)
        .map(move |link| [link / members, link % members])
        .filter(differs)
}

#[derive(Clone)]
enum Last {
    Number(u64),
    /// Each launch of a caller's graph makes one more, so this is `u64::MAX` until the graph is gone.
    OfAGraph(Arc<AtomicU64>),
}

/// Consecutive comparisons in one ledger: a job's only one, or those of a graph's launches. A ledger that has had a difference
/// goes to no other job, so its words stay true for these.
pub(crate) struct Comparisons {
    ledger: LedgerOnHost,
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

    fn load(&self, address: u64) -> u64 {
        self.with_word(Some(address), |word| word.load(Ordering::Acquire))
    }

    /// With no address, to the alarm.
    pub fn store(&self, address: Option<u64>, value: u64) {
        self.with_word(address, |word| word.store(value, Ordering::Release));
    }

    fn is_attached(&self) -> bool {
        self.alarm.read().is_some()
    }

    pub fn word_of(&self, ledger: u64, word: LedgerWord) -> u64 {
        self.load(ledger + 8 * word as u64)
    }

    fn has_alarm(&self) -> bool {
        self.with_word(None, |word| word.load(Ordering::Acquire) != 0)
    }
}

impl LedgerOnHost {
    fn words_of_row(&self, member: usize) -> impl Iterator<Item = u64> + use<> {
        let [start, end] =
            [member, member + 1].map(|row| self.address + row_offset(row, self.members) as u64);
        (start..end).step_by(size_of::<u64>())
    }

    pub fn row(&self, member: usize) -> Vec<u64> {
        self.words_of_row(member)
            .map(|address| self.view.load(address))
            .collect()
    }

    pub fn publish(&self, member: usize, row: &[u64]) {
        for (address, &tally) in self.words_of_row(member).zip(row) {
            self.view.store(Some(address), tally);
        }
    }
}

impl Comparisons {
    /// The one with this `number`, or for a graph all from that one on.
    pub fn new(ledger: LedgerOnHost, number: u64, is_of_a_graph: bool, blame: &Blame) -> Arc<Self> {
        Arc::new(Self {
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
            ledger: self.ledger.clone(),
            first: number + 1,
            last: self.last.clone(),
            blame: self.blame.clone(),
            failure: OnceLock::new(),
        })
    }

    fn word(&self, word: LedgerWord) -> u64 {
        self.ledger.view.word_of(self.ledger.address, word)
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
        self.ledger.view.has_alarm()
    }

    /// The number of the latest that has been made.
    pub fn latest(&self) -> Option<u64> {
        Some(self.word(LedgerWord::Comparisons).min(self.last()))
            .filter(|&latest| latest >= self.first)
    }

    /// The number of the ledger's latest bad comparison, if one of these may be bad. The ledger keeps only the first and the latest,
    /// so all between them count as bad.
    pub fn latest_bad(&self) -> Option<u64> {
        let last_bad = self.word(LedgerWord::LastBad);
        (last_bad >= self.first && self.word(LedgerWord::FirstBad) <= self.last())
            .then_some(last_bad)
    }

    /// The word that tells a kernel as much, and nothing of the ledger's next job. Only a recording goes on with a ledger that has had a difference.
    pub fn failure_word(&self) -> FailureWord {
        let (word, failing) = match self.word(LedgerWord::FirstBad) {
            earlier if (1..self.first).contains(&earlier) => {
                (LedgerWord::LastBad, self.first..=u64::MAX)
            }
            _ => (LedgerWord::FirstBad, 1..=self.last()),
        };
        FailureWord {
            address: self.ledger.address + 8 * word as u64,
            failing,
            count: None,
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get().or_else(|| {
            self.latest_bad()?;
            Some(self.failure.get_or_init(|| self.explain()))
        })
    }

    /// For once the work that makes the last is over. A comparison whose verdict has not reached the host counts as bad,
    /// since its destinations may have been filled with ones.
    pub fn check_made(&self) -> Result<(), Error> {
        let (view, number) = (&self.ledger.view, self.last());
        if self.latest() < Some(number) && self.failure().is_none() && view.is_attached() {
            let lost = Error::corrupted("a GPU's comparison of checksums", "the host", None);
            _ = self.failure.set(lost);
            // The host reports in the kernel's place, which also keeps the ledger from other jobs.
            let store = |word| view.store(Some(self.ledger.address + 8 * word as u64), number);
            view.store(None, 1);
            if self.word(LedgerWord::FirstBad) == 0 {
                store(LedgerWord::FirstBad);
            }
            store(LedgerWord::LastBad);
        }
        self.failure().cloned().map_or(Ok(()), Err)
    }

    /// The kernel names one link. The rows show the others, unless a graph's next launch has begun to replace them.
    fn explain(&self) -> Error {
        let (members, named) = (self.ledger.members, self.word(LedgerWord::BadLink) as usize);
        let rows = Vec::from_iter((0..members).map(|member| Some(self.ledger.row(member))));
        let named = [named / members % members, named % members];
        (self.blame)(&Vec::from_iter([named].into_iter().chain(bad_links(&rows))))
    }

    /// Whether all have been made, and none has found a difference.
    pub fn have_all_agreed(&self) -> bool {
        self.word(LedgerWord::Comparisons) >= self.last() && self.failure().is_none()
    }
}

/// Those that a caller's graph makes from some launch on: one series for each of its checked jobs.
#[derive(Default)]
pub(crate) struct LaunchComparisons {
    jobs: parking_lot::RwLock<Vec<Arc<Comparisons>>>,
    /// Of the differences in all of those.
    pub count: OnceLock<FailureCount>,
    failure: OnceLock<Error>,
}

impl LaunchComparisons {
    pub fn add(&self, job: &Arc<Comparisons>) {
        self.jobs.write().push(job.clone());
    }

    pub fn has_alarm(&self) -> bool {
        self.jobs.read().first().is_some_and(|any| any.has_alarm())
    }

    pub fn failure(&self) -> Option<&Error> {
        if self.failure.get().is_none() && self.has_alarm() {
            let found = self
                .jobs
                .read()
                .iter()
                .find_map(|job| job.failure().cloned())?;
            _ = self.failure.set(found);
        }
        self.failure.get()
    }

    pub fn have_all_agreed(&self) -> bool {
        self.jobs.read().iter().all(|job| job.have_all_agreed())
    }

    /// Of the comparisons that have been made so far: a failure, and if there are jobs, whether each has made one and its latest has agreed.
    /// Then come the later ones.
    pub fn conclude(&self) -> (Option<Error>, Option<bool>, Arc<Self>) {
        let (jobs, later) = (self.jobs.read(), Arc::new(Self::default()));
        // The kernel raises the count only after it has told of the difference.
        if let Some(count) = self.count.get() {
            _ = later.count.set(count.as_of_now());
        }
        let (mut failure, mut has_agreed) = (None, true);
        for job in jobs.iter() {
            // The kernel counts a comparison only after it has told of a difference.
            let (counted, bad) = (job.latest(), job.latest_bad());
            failure = failure.or_else(|| bad.and(job.failure()).cloned());
            has_agreed &= counted > bad;
            later.add(
                &counted
                    .max(bad)
                    .map_or(job.clone(), |latest| job.after(latest)),
            );
        }
        (failure, (!jobs.is_empty()).then_some(has_agreed), later)
    }
}
