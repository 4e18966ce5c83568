//! `gpuferry standin`, with shells, the command itself and this test as the programs that it runs.

pub mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use cudarc::driver::CudaContext;
use gpuferry_standin::StandIn;
use rustix::process::{Pid, Signal, kill_process};
use support::{Folder, GPUFERRY, command, finish, items, outputs, report, text};

const STANDIN: &str = "standin --machine 2x3090-nvlink";

fn shell(script: &str) -> Command {
    let mut command = command(&format!("{STANDIN} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn a_program_finds_cuda_nccl_and_nvml() {
    let copy = report(&format!(
        "{STANDIN} -- gpuferry copy 0 1 --size 1MiB --route nccl"
    ));
    assert!(
        copy["verified"] == true && copy["standin"] == true,
        "{copy}"
    );
    let topo = report("standin --machine dgx1-v100 -- gpuferry topo");
    assert_eq!(items(&topo["gpus"]).len(), 8);
    assert!(
        items(&topo["pairs"])
            .iter()
            .any(|pair| pair["link"] == "NV2"),
        "{topo}"
    );

    let (out, errors) = outputs(&format!("{STANDIN} -- gpuferry plan 0 1"), 0);
    assert!(out.starts_with("Stand-in:"), "{out}");
    assert!(errors.contains("simulated 2x3090-nvlink"), "{errors}");
}

#[test]
fn the_machine_is_as_its_file_flags_and_mask_say() {
    let folder = Folder::default();
    folder.outputs("topo --machine 4xa100-mesh --save m.toml", 0);
    let topo = folder
        .report("CUDA_VISIBLE_DEVICES=3,1 standin --machine m.toml --p2p none -- gpuferry topo");
    let indices: Vec<_> = items(&topo["gpus"])
        .iter()
        .map(|gpu| &gpu["smi_index"])
        .collect();
    assert_eq!(indices, [3, 1]);
    assert_eq!(topo["pairs"][0]["peer_access"], false);
}

#[test]
fn faults_reach_the_program() {
    let copy = |faults| {
        report(&format!(
            "{STANDIN} {faults} -- gpuferry copy 0 1 --size 1MiB"
        ))
    };
    assert_eq!(copy("")["route"], "direct");
    let faulty = copy("--fault drop:direct --fault missing:nccl");
    assert!(
        faulty["route"] == "staged" && faulty["verified"] == true,
        "{faulty}"
    );
    let nccl = items(&faulty["rejected"])
        .iter()
        .find(|other| other["route"] == "nccl")
        .unwrap();
    assert!(text(&nccl["reason"]).contains("NCCL is missing"), "{nccl}");
}

#[test]
fn nvml_can_be_taken_away() {
    let topo = report(&format!("{STANDIN} --fault missing:nvml -- gpuferry topo"));
    assert!(topo["gpus"][0]["smi_index"].is_null(), "{topo}");
}

#[test]
fn the_programs_status_output_and_search_path_are_kept() {
    let script = "echo $LD_LIBRARY_PATH; exit 7";
    let (out, _) = finish(shell(script).env("LD_LIBRARY_PATH", "/opt/mine"), 7);
    let (ours, theirs) = out.split_once(':').unwrap();
    assert_eq!(theirs, "/opt/mine\n");
    assert!(
        !std::path::Path::new(ours).exists(),
        "{ours} was left behind"
    );
    finish(&mut shell("kill -KILL $$"), 128 + 9);
}

#[test]
fn a_hazard_is_printed_and_makes_the_status_1() {
    const NAME: &str = "a_hazard_is_printed_and_makes_the_status_1";
    if StandIn::is_inside() {
        // cudarc does not make the free of a source wait for another GPU's copy of it.
        let [here, there] = [0, 1].map(|gpu| CudaContext::new(gpu).unwrap().new_stream().unwrap());
        let src = here.alloc_zeros::<u8>(4096).unwrap();
        let _dst = there.clone_dtod(&src).unwrap();
        return drop(src);
    }
    // The second outlives the command, and hides its own standard error.
    for script in ["\"$0\" $1", "(sleep 0.2; \"$0\" $1 >/dev/null 2>&1) &"] {
        let (_, errors) = finish(
            shell(script)
                .arg(std::env::current_exe().unwrap())
                .arg(NAME),
            1,
        );
        assert!(
            errors.contains("hazard: process") && errors.contains("a free"),
            "{errors}"
        );
        assert!(
            errors.contains("found 1 hazard; the command ended with status 0"),
            "{errors}"
        );
    }
}

#[test]
fn termination_is_passed_on() {
    let script = "trap 'exit 5' TERM; echo ready; for _ in $(seq 300); do sleep 0.1; done";
    let mut child = shell(script)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(5));
}

#[test]
fn mistakes_are_explained() {
    for (line, status, cause) in [
        ("standin -- true", 2, "give --machine"),
        ("standin --machine 2x3090-nvlink", 2, "<COMMAND>"),
        (
            "standin --machine 2x3090-nvlink --fault melt:gpu -- true",
            2,
            "melt",
        ),
        (
            "standin --machine 2x3090-nvlink -- no-such-program",
            1,
            "check its name",
        ),
    ] {
        let (_, errors) = outputs(line, status);
        assert!(errors.contains(cause), "{line}: {errors}");
    }
}

#[test]
fn the_library_must_be_beside_the_command() {
    // A folder of cargo's, since a link cannot leave its file system.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let installed = folder.path().join("gpuferry");
    std::fs::hard_link(GPUFERRY, &installed).unwrap();
    let mut run = Command::new(&installed);
    run.args(STANDIN.split(' ')).args(["--", GPUFERRY, "topo"]);
    let (_, errors) = finish(&mut run, 1);
    assert!(errors.contains("cargo build --release"), "{errors}");

    std::fs::hard_link(
        StandIn::library(),
        folder.path().join("libgpuferry_standin.so"),
    )
    .unwrap();
    assert!(finish(&mut run, 0).0.contains("RTX 3090"));
}
