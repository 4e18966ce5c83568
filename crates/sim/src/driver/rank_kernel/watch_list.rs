//! The words that a launch reads before it begins, which tell whether earlier work has failed.

use super::counters::{load_32, load_64, store_32};
use super::program::RankProgram;
use crate::driver::effects::Hardware;
use crate::model::costs;

const SLOTS: u64 = 32;
const IS_BAD: u64 = 0;
const NEXT_PAGE: u64 = 1;
const LOOKS_AGAIN: u64 = 2;
const FIRST_WATCHED: u64 = 3;

/// Whether the program's list tells of a failure, and the seconds that it takes to read.
/// `None` if it has an address at which `gpu` would fault.
pub(super) fn read(
    hardware: &mut Hardware,
    gpu: usize,
    program: &RankProgram,
) -> Option<(bool, f64)> {
    let (mut page, looks_again_word) = (program.watch_list, program.looks_again_word());
    if page == 0
        || program.is_first_look == 0 && load_32(&mut hardware.memory, looks_again_word) == 0
    {
        return Some((false, 0.0));
    }
    let mut load = |address: u64| {
        let address = hardware.resolve(gpu, address)?;
        hardware.memory.find(address)?;
        address
            .is_multiple_of(8)
            .then(|| load_64(&mut hardware.memory, address))
    };
    let (mut is_bad, mut round_trips) = (false, 0.0);
    let looks_again = load(page + 8 * LOOKS_AGAIN)?;
    while page != 0 {
        is_bad |= load(page + 8 * IS_BAD)? != 0;
        let mut has_addresses = false;
        for slot in FIRST_WATCHED..SLOTS {
            let (address, bounds) = (load(page + 8 * slot)?, page + 8 * SLOTS + 16 * slot);
            if address != 0 {
                has_addresses = true;
                is_bad |= (load(bounds)?.max(1)..=load(bounds + 8)?).contains(&load(address)?);
            }
        }
        // A warp reads all of a page's slots at once, and then all of their words.
        round_trips += if has_addresses { 2.0 } else { 1.0 };
        page = load(page + 8 * NEXT_PAGE)?;
    }
    store_32(&mut hardware.memory, looks_again_word, looks_again as u32);
    Some((is_bad, round_trips * costs::PCIE_ROUND_TRIP))
}
