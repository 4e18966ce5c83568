//! Hints, on presets and on descriptions.

use gpuferry_sim::{Hints, Machine, PeerAccess};

const PASTE: &str = include_str!("fixtures/bridged-pair.txt");

fn preset_with(name: &str, hints: Hints) -> Machine {
    Machine::preset(name).unwrap().with_hints(&hints).unwrap()
}

fn assumes(machine: &Machine, words: &str) -> bool {
    machine
        .assumptions()
        .iter()
        .any(|sentence| sentence.contains(words))
}

#[test]
fn hints_that_change_nothing_leave_a_preset_alone() {
    let hints = Hints::default()
        .gpu("H100")
        .pcie(5)
        .peer_access(PeerAccess::NvLink);
    assert_eq!(
        preset_with("hgx-8xh100", hints),
        Machine::preset("hgx-8xh100").unwrap()
    );
}

#[test]
fn another_model_brings_its_own_links_and_peer_access() {
    let a100s = preset_with("hgx-8xh100", Hints::default().gpu("a100"));
    assert_eq!(a100s.wiring().nvlinks_between(0, 7), 12);
    assert_eq!(a100s.wiring().gpus[0].pcie.generation, 4);
    assert!(assumes(&a100s, "cut in proportion"));

    let unbridged = preset_with("2x3090-nvlink", Hints::default().gpu("rtx4090"));
    assert!(unbridged.wiring().nvlinks.is_empty() && unbridged.wiring().peer_access.is_empty());
    assert_eq!(unbridged.wiring().gpus[1].name, "NVIDIA GeForce RTX 4090");
    assert!(assumes(&unbridged, "removed"));

    let newer = preset_with("dual-socket-8x3090", Hints::default().gpu("rtxpro6000"));
    assert_eq!(newer.wiring().peer_access.len(), 56);
    assert!(assumes(&newer, "stay at Gen4"));
}

#[test]
fn a_generation_sets_every_link_up_to_the_cards_own() {
    for (asked, card) in [(3, 3), (5, 4)] {
        let machine = preset_with("dual-socket-8x3090", Hints::default().pcie(asked));
        assert_eq!(machine.wiring().switches[1].uplink.generation, asked);
        assert_eq!(machine.wiring().gpus[7].pcie.generation, card);
        assert_eq!(assumes(&machine, "Gen4 card"), asked != card);
    }
}

#[test]
fn peer_access_can_be_forced_on() {
    let machine = preset_with(
        "dual-socket-8x3090",
        Hints::default().peer_access("all".parse().unwrap()),
    );
    assert_eq!(machine.wiring().peer_access.len(), 56);
    assert!(assumes(&machine, "stock driver denies"));
}

#[test]
fn what_a_hint_settles_is_no_longer_assumed() {
    let hints = Hints::default()
        .gpu("rtx3090")
        .pcie(3)
        .peer_access(PeerAccess::None);
    let machine = Machine::parse(PASTE, &hints).unwrap();
    assert!(machine.wiring().peer_access.is_empty());
    assert!(
        !assumes(&machine, "set it with"),
        "{:?}",
        machine.assumptions()
    );
    let later = Machine::parse(PASTE, &Hints::default())
        .unwrap()
        .with_hints(&hints)
        .unwrap();
    assert_eq!(later, machine);
}

#[test]
fn a_wrong_hint_is_refused_with_the_choices() {
    let refusal = |hints| Machine::parse(PASTE, &hints).unwrap_err().to_string();
    assert!(refusal(Hints::default().gpu("rtx9")).contains("rtx3090, a6000"));
    assert!(refusal(Hints::default().pcie(7)).contains("1 to 6"));
    assert!(refusal(Hints::default().gpu("l4")).contains("shows NV4, but the l4 has 0"));
    assert!(
        "some"
            .parse::<PeerAccess>()
            .unwrap_err()
            .to_string()
            .contains("all, nvlink or none")
    );
}
