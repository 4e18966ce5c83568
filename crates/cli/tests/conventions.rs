//! What holds for every command: exit statuses, JSON, names of GPUs, and safe output.

pub mod support;

use support::{Folder, command, finish, finish_with_json, items, outputs, report, text};

const PAIR: &str = "--machine 2x3090-nvlink";

#[test]
fn every_command_says_that_it_is_simulated() {
    let folder = Folder::default();
    for line in [
        "topo",
        "plan 0 1 --size 1.5GB",
        "copy 0 1 --size 4096",
        "doctor",
        "bench --sizes 4KiB --only latency",
        "place --workers 2",
    ] {
        assert_eq!(
            folder.report(&format!("{line} {PAIR}"))["source"],
            "simulated"
        );
        let (out, _) = folder.outputs(&format!("{PAIR} {line}"), 0);
        assert!(out.starts_with("Simulated: 2x3090-nvlink"), "{out}");
    }
}

#[test]
fn only_a_command_without_a_machine_is_told_to_give_one() {
    for line in [
        "topo", "plan 0 1", "copy 0 1", "doctor", "bench", "selftest",
    ] {
        let refusal = finish_with_json(&mut command(&format!("CUDA_VISIBLE_DEVICES= {line}")), 1);
        assert_eq!(refusal["source"], "hardware");
        assert!(text(&refusal["error"]).contains("--machine"), "{refusal}");
    }
    let (_, errors) = outputs(&format!("CUDA_VISIBLE_DEVICES= topo {PAIR}"), 1);
    assert!(
        errors.contains("CUDA_VISIBLE_DEVICES") && !errors.contains("--machine"),
        "{errors}"
    );
}

#[test]
fn bad_arguments_exit_2_with_the_cause() {
    let folder = Folder::default();
    for (line, cause) in [
        ("plan 0", "<DST>"),
        ("plan 0 2", "2 visible GPUs"),
        ("plan 0 GPU-", "must fit just one GPU"),
        ("plan 0 0,1", "one destination"),
        ("plan 0 1 --size lots", "64KiB"),
        ("plan 0 1 --size 99999999999999999999999", "size"),
        ("plan 0 1 --route warp", "staged"),
        ("plan 0 1 --via 5", "2 visible GPUs"),
        ("plan 0 1 --profile absent.json", "tune --save"),
        ("copy host pageable", "make one of them a GPU"),
        ("copy host 1,smi:1", "GPU 1 twice"),
        ("copy host 0,1 --both-ways", "one destination"),
        ("copy host 0,1 --blocks 2", "one destination"),
        ("copy 0 1 --blocks 2 --rows 2", "cannot be used with"),
        ("copy 0 1 --rows 0", "ask for 1 to"),
        ("plan 0 1 --buffers 99999", "ask for 1 to 16384"),
        (
            "copy 0 1 --size 64 --buffers 8 --blocks 9",
            "ask for 1 to 8",
        ),
        ("copy 0 all --replay", "one destination"),
        ("copy 0 1 --size 16 --blocks 0", "1 to 16"),
        ("copy 0 1 --trace absent/t.json", "cannot write"),
        ("bench --sizes 0", "--sizes"),
        ("bench --only host --svg p.svg", "one-way"),
        ("tune --save p.json --gpus none", "at least one GPU"),
        ("topo --gpu abacus", "rtx3090"),
        ("topo --pcie 9", "1 to 6"),
        ("topo --p2p some", "nvlink"),
        ("topo --timeout 0", "positive"),
        ("topo --fault rate:direct", "needs a value"),
        ("topo --fault drop:direct:0-2", "names GPU 2"),
    ] {
        let refusal = finish_with_json(&mut folder.command(&format!("{line} {PAIR}")), 2);
        assert_eq!(refusal["source"], "simulated");
        assert!(text(&refusal["error"]).contains(cause), "{line}: {refusal}");
    }
    for (line, cause) in [
        ("topo --fault drop:direct", "--machine"),
        ("topo --machine x", "1xh100"),
    ] {
        let (out, errors) = folder.outputs(line, 2);
        assert!(out.is_empty() && errors.contains(cause), "{line}: {errors}");
    }
}

#[test]
fn a_job_that_cannot_be_done_exits_1() {
    for (line, cause) in [
        ("copy 0 1 --size 1TB", "no room"),
        ("plan 0 1 --route direct --p2p none", "no peer access"),
        (
            "copy 0 1 --size 64KiB --route direct --fault drop:direct",
            "wrong bytes",
        ),
        (
            "copy 0 1 --size 64KiB --route nccl --fault missing:nccl",
            "NCCL",
        ),
        (
            "copy host 0 --size 64KiB --fault garble:host:0",
            "wrong bytes",
        ),
    ] {
        let (out, errors) = outputs(&format!("{line} {PAIR}"), 1);
        assert!(out.is_empty() && errors.contains(cause), "{line}: {errors}");
    }
}

#[test]
fn a_gpu_goes_by_any_of_its_names_under_a_mask() {
    let masked = "CUDA_VISIBLE_DEVICES=6,2 --machine dual-socket-8x3090";
    let shown = report(&format!("{masked} topo"));
    let gpu = &shown["gpus"][1];
    assert_eq!(
        (items(&shown["gpus"]).len(), &gpu["smi_index"]),
        (2, &2.into())
    );
    let uuid = text(&gpu["uuid"]);
    for name in ["1", "smi:2", uuid, &uuid[..12], text(&gpu["pci"])] {
        let copied = report(&format!("{masked} copy host {name} --size 4096"));
        assert_eq!(items(&copied["contexts"]), [1], "{name}");
    }
}

#[test]
fn a_closed_pipe_is_quiet() {
    for line in ["topo", "topo --json", "copy 0 1 --size 4096", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (_, errors) = finish(command(&format!("{PAIR} {line}")).stdout(writer), 0);
        assert_eq!(errors, "");
    }
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let folder = Folder::with_machine("name = \"\u{1b}[2J\"\n[[gpu]]\nmodel = \"l4\"");
    for (line, status) in [
        ("topo --machine m.toml", 2),
        ("topo --machine \u{1b}[2J", 2),
        ("topo --machine 1xh100 --svg \u{1b}[2J/x", 2),
        (
            "CUDA_VISIBLE_DEVICES=1,\u{1b}[2J doctor --machine 2x3090-nvlink",
            0,
        ),
    ] {
        let (out, errors) = folder.outputs(line, status);
        assert!(!(out + &errors).contains('\u{1b}'), "{line:?}");
    }
}

#[test]
fn a_save_that_fails_or_is_killed_leaves_the_old_file() {
    let folder = Folder::default();
    folder.report("topo --machine 1xh100 --save m.toml --svg m.svg");
    for (flag, name) in [("--save", "m.toml"), ("--svg", "m.svg")] {
        let old = folder.read(name);
        // A limit on file size kills the command halfway, or with its signal ignored fails the write.
        for (trap, status) in [("", None), ("trap '' XFSZ;", Some(2))] {
            let script =
                format!("{trap} ulimit -f 1; exec \"$0\" topo --machine dgx1-v100 {flag} {name}");
            let mut shell = std::process::Command::new("sh");
            shell
                .current_dir(folder.path())
                .args(["-c", &script, support::GPUFERRY]);
            assert_eq!(shell.output().unwrap().status.code(), status, "{script}");
            assert_eq!(folder.read(name), old, "{script}");
        }
    }
}

#[test]
fn a_save_keeps_links_and_permissions_and_can_go_to_a_pipe() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = Folder::default();
    let (real, link) = (
        folder.path().join("real.toml"),
        folder.path().join("link.toml"),
    );
    folder.write("real.toml", "old");
    std::fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&real, &link).unwrap();
    folder.report("topo --machine 1xh100 --save link.toml");
    assert!(link.is_symlink() && folder.read("real.toml").contains("h100"));
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);

    let (output, _) = folder.outputs("topo --machine 1xh100 --save /dev/stdout", 0);
    assert!(output.contains("format_version"), "{output}");
}
