//! Checks the counters' protocol with `loom`, in every order that weak memory allows.
//!
//! Each model has one thread for a block, since its barriers order its threads, and relaxed accesses for the
//! kernel's volatile ones. A model has no sums, so the protocol alone must keep a slot's bytes right. A poll that
//! finds nothing ends its thread: it changes nothing, so a later poll that succeeds might as well be the first.
//!
//! `loom` never lets a store overtake an earlier load. The kernel relies on that only where the store depends on
//! the load: an acknowledgement on the slot's sum, and a slot's new bytes on the acknowledgement.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use loom::sync::atomic::{AtomicU32, fence};
use loom::thread;

/// Something that the kernel does for the sake of order.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Precaution {
    WritersFence,
    StagedWritersFence,
    ReadersFence,
    FenceAfterLooking,
    WaitForTheSlotBeforeLast,
    WaitForEarlierCalls,
}
use Precaution::*;

/// Each fence, with its comment in the kernel's source, in the order of that file.
const FENCES: [(Precaution, &str); 4] = [
    (ReadersFence, "the flag before the slot's bytes"),
    (
        FenceAfterLooking,
        "a peer's leaving before its last counter, since it may have done its part first",
    ),
    (WritersFence, "the slot's bytes before the flag"),
    (
        StagedWritersFence,
        "the copy engines' bytes before the flag",
    ),
];

/// What has happened in any of a model's executions.
#[derive(Default)]
struct Findings {
    has_finished: AtomicBool,
    has_gone_wrong: AtomicBool,
}

/// One link, in one execution. A slot's bytes are its count.
struct Link {
    slots: [AtomicU32; 2],
    flags: [AtomicU32; 2],
    acknowledgement: AtomicU32,
    abort: AtomicU32,
    omitted: Option<Precaution>,
    findings: Arc<Findings>,
}

impl Link {
    fn takes(&self, precaution: Precaution) -> bool {
        self.omitted != Some(precaution)
    }

    fn fence(&self, precaution: Precaution) {
        if self.takes(precaution) {
            fence(AcqRel);
        }
    }

    fn expect(&self, is_right: bool) {
        self.findings.has_gone_wrong.fetch_or(!is_right, Relaxed);
    }

    fn finish(&self) {
        self.findings.has_finished.store(true, Relaxed);
    }

    /// `count` slots have passed so far.
    fn has_a_free_slot(&self, round: usize, count: u32) -> bool {
        let needed = match round {
            0 if self.takes(WaitForEarlierCalls) => count,
            _ if self.takes(WaitForTheSlotBeforeLast) => count.saturating_sub(1),
            _ => 0,
        };
        self.acknowledgement.load(Relaxed) >= needed
    }

    fn post(&self, count: u32) {
        self.flags[count as usize % 2].store(count, Relaxed);
    }

    fn has_a_full_slot(&self, count: u32) -> bool {
        let is_full = self.flags[count as usize % 2].load(Relaxed) == count;
        if is_full {
            self.fence(ReadersFence);
        }
        is_full
    }

    fn write(&self, calls: &[usize]) {
        for (round, count) in slots_of(calls) {
            if !self.has_a_free_slot(round, count - 1) {
                return;
            }
            self.slots[round % 2].store(count, Relaxed);
            self.fence(WritersFence);
            self.post(count);
        }
    }

    fn read(&self, calls: &[usize]) {
        for (round, count) in slots_of(calls) {
            if !self.has_a_full_slot(count) {
                return;
            }
            self.expect(self.slots[round % 2].load(Relaxed) == count);
            self.acknowledgement.store(count, Relaxed);
        }
        self.finish();
    }
}

/// The writer's round and the count of each slot, in calls of so many chunks.
fn slots_of(calls: &[usize]) -> impl Iterator<Item = (usize, u32)> {
    calls.iter().flat_map(|&chunks| 0..chunks).zip(1..)
}

/// What the writer does, and what the reader does.
type Model = [fn(&Arc<Link>); 2];

const ONE_SLOT: Model = [|link| link.write(&[1]), |link| link.read(&[1])];
const A_SLOT_REUSED_IN_A_CALL: Model = [|link| link.write(&[3]), |link| link.read(&[3])];
const A_SLOT_REUSED_BY_THE_NEXT_CALL: Model =
    [|link| link.write(&[1, 2]), |link| link.read(&[1, 2])];

const A_STAGED_SLOT: Model = [
    |link| {
        // The stream orders the copy before the launch, but only as this GPU sees them.
        let engines = link.clone();
        let copy = thread::spawn(move || engines.slots[0].store(1, Relaxed));
        copy.join().unwrap();
        link.fence(StagedWritersFence);
        link.post(1);
    },
    |link| link.read(&[1]),
];

const A_PEER_THAT_LEAVES: Model = [
    |link| {
        link.write(&[1]);
        // Its launch ends and its process exits, before the reader's host can notice and abort.
        fence(AcqRel);
        link.abort.store(1, Relaxed);
    },
    |link| {
        let has_left = link.abort.load(Relaxed) == 1;
        link.fence(FenceAfterLooking);
        if has_left {
            link.expect(link.has_a_full_slot(1));
            link.finish();
        }
    },
];

/// Each precaution, and a model that needs it.
const MODELS: [(Precaution, Model); 6] = [
    (WritersFence, ONE_SLOT),
    (ReadersFence, ONE_SLOT),
    (StagedWritersFence, A_STAGED_SLOT),
    (FenceAfterLooking, A_PEER_THAT_LEAVES),
    (WaitForTheSlotBeforeLast, A_SLOT_REUSED_IN_A_CALL),
    (WaitForEarlierCalls, A_SLOT_REUSED_BY_THE_NEXT_CALL),
];

fn can_go_wrong([writer, reader]: Model, omitted: Option<Precaution>) -> bool {
    let findings = Arc::new(Findings::default());
    let shared = findings.clone();
    loom::model::Builder::new().check(move || {
        let link = Arc::new(Link {
            slots: Default::default(),
            flags: Default::default(),
            acknowledgement: Default::default(),
            abort: Default::default(),
            omitted,
            findings: shared.clone(),
        });
        let readers_link = link.clone();
        let reading = thread::spawn(move || reader(&readers_link));
        writer(&link);
        reading.join().unwrap();
    });
    assert!(
        findings.has_finished.load(Relaxed),
        "no execution reached the end"
    );
    findings.has_gone_wrong.load(Relaxed)
}

#[test]
fn the_protocol_holds() {
    for (precaution, model) in MODELS {
        assert!(!can_go_wrong(model, None), "the model for {precaution:?}");
    }
}

#[test]
fn the_protocol_fails_without_any_one_precaution() {
    for (precaution, model) in MODELS {
        assert!(can_go_wrong(model, Some(precaution)), "{precaution:?}");
    }
}

#[test]
fn the_models_have_exactly_the_kernels_fences() {
    let source = include_str!("../../kernels/rank.cu");
    let calls = source
        .lines()
        .filter_map(|line| line.split_once("fence();"));
    let comments: Vec<_> = calls
        .map(|(_, rest)| rest.trim_start_matches([' ', '/']))
        .collect();
    assert_eq!(comments, FENCES.map(|(_, comment)| comment));
    for (fence, _) in FENCES {
        assert!(MODELS.iter().any(|&(precaution, _)| precaution == fence));
    }
}
