//! Compiles and calls `harness.c`.

use std::mem::offset_of;
use std::sync::LazyLock;

use crate::bus::{Bus, Wide};
use crate::rank_program::*;
use crate::support::kernels::compile;

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Assertions in C, so that the harness compiles only if the kernel's structs and constants are the library's.
fn layout_assertions() -> String {
    let mut facts = Vec::new();
    macro_rules! constants {
        ($($name:ident)*) => {$(facts.push(format!("{} == {}", stringify!($name), $name));)*};
    }
    macro_rules! fields {
        ($name:ident: $($field:ident)*) => {
            // This pattern fails to compile if the list lacks a field.
            let _ = |$name { $($field: _),* }: $name| ();
            let name = stringify!($name);
            facts.push(format!("sizeof(struct {name}) == {}", size_of::<$name>()));
            $(
                let (field, offset) = (stringify!($field), offset_of!($name, $field));
                let size = size_of_field(|whole: &$name| &whole.$field);
                facts.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                facts.push(format!("sizeof((struct {name} *)0)->{field} == {size}"));
            )*
        };
    }
    constants!(MOST_RANKS MOST_TASKS MOST_LINKS MOST_OPERATIONS MOST_PLACES NO_CHANNEL);
    fields!(Task: tag chunks chunk_bytes blocks first_lag last_lag unused);
    fields!(Link: task peer is_outgoing is_shared channel first_lag last_lag unused);
    fields!(Operation: bytes task lag first_place sources destinations takes_partial gives_partial unused);
    fields!(Place: address offset channel);
    fields!(Staged: round is_staged posts_earlier runs is_last);
    fields!(RankProgram: status counters state watch_list is_first_look deadline_nanoseconds stripe_bytes stripes number reduction
        rank ranks takes_turns task_count link_count operation_count channel_count first_stripe
        staged tasks links operations places);
    let assertion = |fact| format!("_Static_assert({fact}, \"{fact}\");\n");
    facts.iter().map(assertion).collect()
}

#[repr(C)]
struct Callbacks<'a> {
    load: extern "C" fn(&mut Bus<'a>, u64, u32) -> u64,
    store: extern "C" fn(&mut Bus<'a>, u64, u32, u64),
    load_slot: extern "C" fn(&mut Bus<'a>, u64, &mut Wide),
    store_slot: extern "C" fn(&mut Bus<'a>, u32, u64, &Wide),
    fence: extern "C" fn(&mut Bus<'a>, u32),
    barrier: extern "C" fn(&mut Bus<'a>),
    nanoseconds: extern "C" fn(&mut Bus<'a>) -> u64,
}

static LIBRARY: LazyLock<libloading::Library> =
    LazyLock::new(|| compile(&[include_str!("harness.c"), &layout_assertions()]));

/// Runs one block to its end.
///
/// # Safety
/// The caller's buffers that the program names are allocated. The bus checks all other addresses.
pub unsafe fn run_block(program: &RankProgram, block: u32, threads: u32, seed: u32, bus: &mut Bus) {
    type Run = unsafe extern "C" fn(&RankProgram, u32, u32, u32, &Callbacks, &mut Bus) -> i32;
    let callbacks = Callbacks {
        load: Bus::load,
        store: Bus::store,
        load_slot: Bus::load_slot,
        store_slot: Bus::store_slot,
        fence: Bus::fence,
        barrier: Bus::barrier,
        nanoseconds: Bus::nanoseconds,
    };
    // SAFETY: this is the signature of `run`, and the caller vouches for the rest.
    let line = unsafe {
        LIBRARY.get::<Run>("run").unwrap()(program, block, threads, seed, &callbacks, bus)
    };
    assert!(line == 0, "only some threads came to rank.cu:{line}");
}

#[test]
fn the_kernels_structs_and_constants_are_the_librarys() {
    LazyLock::force(&LIBRARY);
}
