//! Runs the examples, which `cargo test` builds, on the stand-in.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use gpuferry_standin::StandIn;

fn example(name: &str) -> PathBuf {
    let path = std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
        .join(name);
    assert!(
        path.exists(),
        "build the examples first: cargo build --examples"
    );
    path
}

fn says(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && words.iter().all(|word| text.contains(word)),
        "{output:?}"
    );
}

#[test]
fn with_fewer_than_two_gpus_they_say_that_they_are_simulated() {
    let standin = StandIn::new("1xh100");
    for (name, word) in [
        ("cross_socket", "The choice is staged"),
        ("exchange", "Both ways"),
        ("streams", "in order"),
        ("tokio_copies", "Task 3"),
        ("tcp_feed", "every byte"),
        ("tensor_parallel", "Every sum is right"),
        ("kv_handoff", "Every block is right"),
        ("kv_between_processes", "Every block is right"),
        ("load_safetensors", "Every tensor is right"),
    ] {
        says(
            &mut standin.command(example(name)),
            &["simulated dual-socket-8x3090", word],
        );
    }
}

#[test]
fn with_two_they_use_them() {
    let standin = StandIn::new("2x3090-nvlink");
    says(
        &mut standin.command(example("tokio_copies")),
        &["this machine's GPUs", "Task 3"],
    );
    says(
        &mut standin.command(example("cudarc_pipeline")),
        &["every number is right"],
    );
}

#[test]
fn a_process_for_each_gpu_decodes_in_a_graph_and_averages_buckets() {
    let standin = StandIn::new("cloud-4xl4").lenient();
    for (name, word) in [
        ("decode_in_a_graph", "decoded"),
        ("gradient_buckets", "averaged"),
    ] {
        let lines = [0, 1, 2, 3].map(|rank| format!("Rank {rank} has {word}"));
        says(
            &mut standin.command(example(name)),
            &lines.each_ref().map(String::as_str),
        );
    }
}

fn mpirun(standin: &StandIn, laps: &str) -> Command {
    let mut command = standin.command("mpirun");
    command
        .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    // Left to itself, mpirun would kill the other ranks before they could notice a death.
    command.args([
        "-n",
        "4",
        "--oversubscribe",
        "--timeout",
        "120",
        "--mca",
        "orte_enable_recovery",
        "1",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ]);
    command
        .arg(example("mpi_ring"))
        .arg(standin.folder().join("ticket"))
        .arg(laps);
    command
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn a_buffer_goes_round_four_processes() {
    let standin = StandIn::new("4xa100-mesh");
    says(
        &mut mpirun(&standin, "2"),
        &[
            "rank 0 has its own",
            "rank 1 has its own",
            "rank 2 has its own",
            "rank 3 has its own",
            "rank 3 has joined on GPU 3",
        ],
    );
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn killing_one_rank_fails_the_others() {
    let standin = StandIn::new("4xa100-mesh");
    let mut launcher = mpirun(&standin, "1000000")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
    let joined: Vec<String> = lines.by_ref().take(4).map(Result::unwrap).collect();
    let victim = joined[3].rsplit(' ').next().unwrap().parse().unwrap();
    // SAFETY: it only sends a signal, to a rank that this test started.
    assert_eq!(unsafe { libc::kill(victim, libc::SIGKILL) }, 0);
    let mut complaints = String::new();
    launcher
        .stderr
        .take()
        .unwrap()
        .read_to_string(&mut complaints)
        .unwrap();
    launcher.wait().unwrap();
    // Each noticed for itself, and before its deadline, which would have been another error.
    assert_eq!(complaints.matches(" has died").count(), 3, "{complaints}");
}
