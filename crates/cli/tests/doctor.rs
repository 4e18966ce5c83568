//! `gpuferry doctor`.

pub mod support;

use support::{Folder, finish_with_json, items, text};

const PAIR: &str = "--machine 2x3090-nvlink";
const TWO_L40S: &str = "[[gpu]]\nmodel = \"l40s\"\ncount = 2";

/// Some finding of this severity has all of `words`. Only an error makes the command fail.
#[track_caller]
fn finds(folder: &Folder, line: &str, severity: &str, words: &[&str]) {
    let mut doctor = folder.command(&format!("{line} doctor"));
    let report = finish_with_json(&mut doctor, i32::from(severity == "error"));
    let found = items(&report["findings"]).iter().any(|finding| {
        finding["severity"] == severity
            && words.iter().all(|word| text(&finding["message"]).contains(word))
    });
    assert!(found, "{report:#}");
}

#[test]
fn a_sound_machine_has_nothing_to_mend() {
    let report = support::report(&format!("doctor {PAIR}"));
    let severities: Vec<&str> =
        items(&report["findings"]).iter().map(|finding| text(&finding["severity"])).collect();
    assert_eq!(severities, ["info"]);
}

#[test]
fn a_broken_link_is_an_error() {
    for (fault, words) in [
        ("garble:direct:0-1", ["corrupts", "0->1", "IOMMU"]),
        ("hang:direct:1-0", ["hangs", "1->0", "ACS"]),
        ("drop:host:1", ["wrong bytes", "GPUs 1", "Reseat"]),
    ] {
        finds(&Folder::default(), &format!("{PAIR} --fault {fault}"), "error", &words);
    }
}

#[test]
fn it_warns_of_the_iommu() {
    let folder = Folder::with_machine(&format!("iommu = true\n{TWO_L40S}"));
    finds(&folder, "--machine m.toml", "warning", &["IOMMU", "iommu=pt"]);
}

#[test]
fn it_warns_of_a_narrow_slot() {
    let folder = Folder::with_machine("[[gpu]]\nmodel = \"rtx3090\"\nwidth = 4");
    finds(&folder, "--machine m.toml", "warning", &["narrow slot", "x4"]);
}

#[test]
fn it_warns_of_a_link_that_trained_narrower_than_its_slot() {
    let line = format!("{PAIR} --fault answer:nvmlDeviceGetCurrPcieLinkWidth=4");
    finds(&Folder::default(), &line, "warning", &["narrow slot", "x4"]);
}

#[test]
fn it_warns_of_a_slow_host_link() {
    let line = format!("{PAIR} --fault rate:host=3");
    finds(&Folder::default(), &line, "warning", &["host link is slow"]);
}

#[test]
fn it_warns_of_missing_nccl() {
    finds(&Folder::default(), &format!("{PAIR} --fault missing:nccl"), "warning", &["NCCL"]);
}

#[test]
fn it_warns_of_a_mask_that_hides_gpus() {
    let line = format!("CUDA_VISIBLE_DEVICES=0 {PAIR}");
    finds(&Folder::default(), &line, "warning", &["GPUs 1", "hidden by CUDA_VISIBLE_DEVICES=0"]);
}

#[test]
fn it_warns_of_numberings_that_disagree() {
    let gpu = |index| format!("[[gpu]]\nmodel = \"l4\"\nsmi_index = {index}\n");
    let folder = Folder::with_machine(&(gpu(1) + &gpu(0)));
    finds(&folder, "--machine m.toml", "warning", &["CUDA's 0 is nvidia-smi's 1", "UUID"]);
}
