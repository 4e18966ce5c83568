//! The checksum kernel, as two members that share this CPU.

use std::ops::Range;

use bytemuck::Zeroable;
use fastrand::Rng;

use crate::checksum::checksum;
use crate::checksum_arguments::*;
use crate::launch;

const SENDER: usize = 0;
const RECEIVER: usize = 1;

struct Link {
    tallies: [Vec<u64>; 2],
    ledger: Vec<u64>,
    host: Box<Host>,
}

#[derive(Default)]
#[repr(C)]
struct Host {
    alarm: u64,
    lost_stores: u64,
    has_trapped: u64,
    failure_count: u64,
}

/// Some bytes of a buffer, as the kernel is told of them.
struct Selected {
    area: Area,
    dimensions: Vec<[i64; 2]>,
    list: Option<Vec<u32>>,
}

fn contiguous(buffer: &mut [u8], bytes: Range<usize>, position: u64) -> Selected {
    let area = Area {
        address: buffer.as_mut_ptr() as u64,
        position,
        run_bytes: buffer.len() as u64,
        start: bytes.start as u64,
        end: bytes.end as u64,
        ..Area::zeroed()
    };
    Selected {
        area,
        dimensions: Vec::new(),
        list: None,
    }
}

impl Link {
    fn new() -> Self {
        Self {
            tallies: [(); 2].map(|()| vec![0; tallies_bytes(2) / 8]),
            ledger: vec![0; row_offset(2, 2) / 8],
            host: Box::default(),
        }
    }

    fn launch(&mut self, member: usize, areas: &[(&Selected, Purpose)], steps: u8) {
        let mut arguments = ChecksumArguments::zeroed();
        arguments.tallies = self.tallies[member].as_mut_ptr() as u64;
        (arguments.ledger, arguments.alarm) =
            (self.ledger.as_mut_ptr() as u64, &raw mut *self.host as u64);
        arguments.failure_count = &raw mut self.host.failure_count as u64;
        (arguments.member, arguments.members, arguments.steps) = (member as u8, 2, steps);
        for &(selected, purpose) in areas {
            let runs = selected
                .list
                .as_deref()
                .map_or(Runs::Strided(&selected.dimensions), Runs::Listed);
            let peers = 1 << (1 - member);
            assert!(arguments.add(
                Area {
                    peers,
                    ..selected.area
                },
                runs,
                purpose
            ));
        }
        // SAFETY: every area lies within a buffer of the test's, and the rest within this link.
        unsafe {
            launch(
                "launch_checksum",
                &arguments,
                arguments.thread_blocks() as usize,
            )
        };
    }

    fn word(&self, word: LedgerWord) -> u64 {
        self.ledger[word as usize]
    }

    /// Whether the receiver, which sums its bytes in two launches, finds that they agree with the sender's.
    fn agrees(&mut self, random: &mut Rng, sent: &[u8], received: &mut [u8]) -> bool {
        let (position, len, shift) = (random.u64(..1 << 40), sent.len(), random.usize(..16));
        let mut source = [&[0; 16][..shift], sent].concat();
        self.launch(
            SENDER,
            &[(
                &contiguous(&mut source[shift..], 0..len, position),
                Purpose::Sent,
            )],
            step::PUBLISH,
        );
        let cut = random.usize(..len);
        if cut > 0 {
            self.launch(
                RECEIVER,
                &[(&contiguous(received, 0..cut, position), Purpose::Received)],
                0,
            );
        }
        let (rest, whole) = (
            contiguous(received, cut..len, position),
            contiguous(received, 0..len, 0),
        );
        let steps = step::PUBLISH | step::COMPARE | step::REPORT;
        self.launch(
            RECEIVER,
            &[(&rest, Purpose::Received), (&whole, Purpose::Spoiled)],
            steps,
        );
        self.word(LedgerWord::LastBad) != self.word(LedgerWord::Comparisons)
    }
}

/// Random bytes, or ones with little in them for a checksum to go by.
fn some_bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    match random.u8(..4) {
        0 => Vec::from_iter((0..len as u32).flat_map(u32::to_le_bytes).take(len)),
        1 => Vec::from_iter((0..len).map(|_| if random.u8(..) == 0 { 0x80 } else { 0 })),
        _ => Vec::from_iter((0..len).map(|_| random.u8(..))),
    }
}

#[test]
fn it_catches_every_kind_of_damage_at_any_alignment_and_nothing_else() {
    let (mut random, mut link, mut caught) = (Rng::with_seed(8), Link::new(), [0; 6]);
    for round in 0..4200 {
        let longest = random.choice([8, 40, 600, 40_000]).unwrap();
        let len = random.usize(2..=longest);
        let (sent, chunk) = (some_bytes(&mut random, len), random.usize(1..=len / 2));
        let first = random.usize(..=len - 2 * chunk);
        let second = random.usize(first + chunk..=len - chunk);
        let (start, kind) = (random.usize(..32), round % 7);
        let mut buffer = [vec![7; start], sent.clone(), vec![7; 16]].concat();
        let received = &mut buffer[start..][..len];
        match kind {
            0 => received[first..][..chunk].fill(0),
            1 => received[first + chunk / 2..first + chunk].fill(0xa5),
            2 => received.copy_within(first..first + chunk, second),
            3 => {
                received[first..][..chunk].copy_from_slice(&sent[second..][..chunk]);
                received[second..][..chunk].copy_from_slice(&sent[first..][..chunk]);
            }
            4 => received[first..][..chunk].copy_from_slice(&some_bytes(&mut random, chunk)),
            5 => received[random.usize(..len)] ^= 1 << random.u8(..8),
            _ => {}
        }
        let is_whole = received == sent;
        assert_eq!(
            link.agrees(&mut random, &sent, received),
            is_whole,
            "round {round}"
        );
        let left = if is_whole { sent } else { vec![0xff; len] };
        assert!(
            buffer == [vec![7; start], left, vec![7; 16]].concat(),
            "round {round}"
        );
        caught
            .get_mut(kind)
            .into_iter()
            .for_each(|count| *count += usize::from(!is_whole));
    }
    assert!(
        caught.iter().all(|&count| count > 400),
        "dropped, cut, repeated, swapped, stale, one bit: {caught:?}"
    );
    assert_eq!(
        (
            link.host.alarm,
            link.word(LedgerWord::BadLink),
            link.word(LedgerWord::Comparisons)
        ),
        (1, 1, 4200)
    );
}

/// A sum modulo 2³² would miss the top bit, and a plain one any two that go opposite ways.
#[test]
fn two_wrong_bits_in_one_lane_do_not_cancel() {
    let (mut random, mut link) = (Rng::with_seed(9), Link::new());
    for _ in 0..2000 {
        let sent = some_bytes(&mut random, 256);
        let (mut received, byte, bit) = (
            sent.clone(),
            random.usize(..128),
            random.choice([0x80, 1]).unwrap(),
        );
        received[byte] ^= bit;
        received[byte + 4 * random.usize(1..32)] ^= bit;
        assert!(!link.agrees(&mut random, &sent, &mut received));
    }
}

#[test]
fn it_sums_and_spoils_just_the_bytes_of_lists_and_strided_views() {
    let mut random = Rng::with_seed(10);
    for round in 0..300 {
        let longest = random.choice([3, 70, 20_000]).unwrap();
        let (run, counts) = (
            random.usize(1..=longest),
            [random.usize(1..5), random.usize(1..4)],
        );
        let (runs, pitch) = (counts[0] * counts[1], run + random.usize(..5));
        let mut buffer = some_bytes(&mut random, 20 * pitch + 16);
        let (start, base) = (random.usize(..runs * run), random.usize(..16));
        let gathered = start..random.usize(start + 1..=runs * run);
        let mut selected = contiguous(&mut buffer[base..], gathered.clone(), random.u64(..1 << 40));
        selected.area.run_bytes = run as u64;
        let offsets: Vec<usize> = if round % 2 == 0 {
            let mut list = Vec::from_iter(0..20);
            random.shuffle(&mut list);
            selected
                .list
                .insert(list)
                .iter()
                .map(|&block| block as usize * run)
                .collect()
        } else {
            // The outer dimension goes backwards.
            selected.area.address += 10 * pitch as u64;
            selected.dimensions = vec![
                [counts[0] as i64, pitch as i64],
                [counts[1] as i64, -5 * pitch as i64],
            ];
            (0..runs)
                .map(|index| (10 + index % counts[0] - 5 * (index / counts[0])) * pitch)
                .collect()
        };
        let places = Vec::from_iter(gathered.map(|byte| base + offsets[byte / run] + byte % run));
        let bytes = Vec::from_iter(places.iter().map(|&place| buffer[place]));
        let (mut link, mut spoiled) = (Link::new(), buffer.clone());
        link.launch(SENDER, &[(&selected, Purpose::Sent)], step::PUBLISH);
        let sum = checksum(&bytes, selected.area.position + start as u64);
        assert_eq!(
            link.ledger[row_offset(SENDER, 2) / 8 + RECEIVER],
            sum,
            "round {round}"
        );

        // The receiver has nothing, and spoils in a launch of its own.
        link.launch(RECEIVER, &[], step::PUBLISH | step::COMPARE);
        link.launch(RECEIVER, &[(&selected, Purpose::Spoiled)], 0);
        places
            .iter()
            .filter(|_| sum != 0)
            .for_each(|&place| spoiled[place] = 0xff);
        assert!(buffer == spoiled, "round {round}");
    }
}

#[test]
fn a_difference_is_told_again_until_it_arrives_or_the_kernel_traps() {
    use LedgerWord::*;
    let mut random = Rng::with_seed(11);
    for round in 0..200 {
        let (mut link, mut bytes) = (Link::new(), [1, 2, 3]);
        // One of the six words never arrives, or every fifth store does at least.
        let (is_dead, insists) = (round % 2 == 0, round < 100);
        link.host.lost_stores = match is_dead {
            true => u64::MAX << (round / 2 % 6),
            false => random.u64(..) & !0x0842_1084_2108_4210,
        };
        link.launch(
            SENDER,
            &[(&contiguous(&mut bytes, 0..3, 0), Purpose::Sent)],
            step::PUBLISH,
        );
        let steps = step::PUBLISH | step::COMPARE | step::REPORT;
        link.launch(
            RECEIVER,
            &[],
            steps | if insists { step::INSIST } else { 0 },
        );
        assert_eq!(
            link.host.has_trapped == 1,
            is_dead && insists,
            "round {round}"
        );
        let words = [BadLink, FirstBad, LastBad, Comparisons].map(|word| link.word(word));
        assert_eq!(words[3] == 1, !is_dead, "round {round}");
        assert!(
            is_dead || (link.host.alarm, link.host.failure_count, words) == (1, 1, [1; 4]),
            "round {round}"
        );
    }
}
