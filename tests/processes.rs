//! Groups of real processes, on the stand-in. Each is this program again, in the test `member`.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use gpuferry::{Ferry, Group, Reduction, Runner, Ticket};
use gpuferry_standin::{StandIn, inside};
use support::*;

/// Its value is the member's part, its rank, the group's size and its GPU.
const PART: &str = "GPUFERRY_TEST_MEMBER";
const MARK: &str = "member says: ";
const DEADLINE: Duration = Duration::from_secs(60);

fn say(text: &str) {
    println!("\n{MARK}{text}");
}

/// Blocks until the test writes a line.
fn hear() -> String {
    std::io::stdin().lines().next().unwrap().unwrap()
}

fn numbers(rank: usize, round: usize, len: usize) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed((rank + 100 * round) as u64);
    (0..len).map(|_| random.i32(-1000..1000)).collect()
}

/// Passes a message round the ring, and all-reduces it. It says whether the numbers were right.
fn one_round(ferry: &Ferry, group: &mut Group, round: usize) -> gpuferry::Result<bool> {
    let (rank, size, len) = (group.rank(), group.size(), [150_000, 3][round % 2]);
    let previous = (rank + size - 1) % size;
    let src = ferry.alloc_from(group.gpu(), &numbers(rank, round, len))?;
    let mut dst = ferry.alloc(group.gpu(), len)?;
    group.exchange((rank + 1) % size, &src, previous, &mut dst)?;
    let has_arrived = ferry.to_vec(&dst)? == numbers(previous, round, len);
    group.all_reduce(&mut dst, Reduction::Sum)?;
    let mut total = vec![0; len];
    for rank in 0..size {
        total
            .iter_mut()
            .zip(numbers(rank, round, len))
            .for_each(|(total, number)| *total += number);
    }
    Ok(has_arrived && ferry.to_vec(&dst)? == total)
}

/// The start and the length of each mapping of memory that other processes have too.
fn shared_mappings() -> Vec<(usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let address = |text| usize::from_str_radix(text, 16).unwrap();
    let mut mappings = Vec::new();
    for line in maps.lines().filter(|line| line.contains("memfd:gpuferry")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        mappings.push((address(start), address(end) - address(start)));
    }
    mappings
}

/// Overwrites a word of a header or a counter, in any member's page.
fn scribble(random: &mut fastrand::Rng) {
    let mut pages = shared_mappings();
    pages.retain(|&(_, len)| len <= 16 * KIB || len == 64 * KIB);
    let (start, _) = random.choice(pages).unwrap();
    let value = [random.u64(..), random.u64(..40), random.u64(..1 << 40)][random.usize(..3)];
    // SAFETY: the page is mapped while the group lives, and the library reads it through atomics.
    unsafe {
        (start as *mut u64)
            .add(random.usize(16..512))
            .write_volatile(value)
    };
}

/// How often a process's threads have left a core. It does not grow while they all sleep, however
/// busy the machine is.
fn activity(process: &Process) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
    let of_thread = |folder: std::path::PathBuf| {
        let text = std::fs::read_to_string(folder.join("status")).unwrap_or_default();
        let counts = text.lines().filter(|line| line.contains("ctxt_switches"));
        counts
            .map(|line| {
                line.split_whitespace()
                    .last()
                    .unwrap()
                    .parse::<u64>()
                    .unwrap()
            })
            .sum::<u64>()
    };
    threads
        .map(|thread| of_thread(thread.unwrap().path()))
        .sum()
}

fn play(part: &str, ferry: &Ferry, group: &mut Group) -> gpuferry::Result<()> {
    match part {
        "rounds" => {
            for round in 0..4 {
                assert!(one_round(ferry, group, round)?);
            }
        }
        "for-ever" => {
            for round in 0.. {
                assert!(one_round(ferry, group, round)?);
            }
        }
        "queued" | "queued-impatient" => {
            group.check_runner(Runner::Kernels)?;
            group.set_queued(true)?;
            for round in 0.. {
                assert!(one_round(ferry, group, round)?);
                if round == 1 {
                    say("running");
                }
            }
        }
        // What a hostile member sends may be wrong.
        "whatever-comes" | "hostile" => {
            let mut random = fastrand::Rng::with_seed(std::process::id().into());
            for round in 0.. {
                one_round(ferry, group, round)?;
                if part == "hostile" {
                    (0..8).for_each(|_| scribble(&mut random));
                }
            }
        }
        "listen" => _ = group.incoming((group.rank() + 1) % group.size()).wait()?,
        "start-and-exit" => {
            let _transfer =
                group.start_send(1, ferry.alloc_from(group.gpu(), &numbers(0, 0, 999))?);
            say("exiting");
            std::process::exit(0);
        }
        // The second send cannot begin until the first has been read.
        "queue-and-exit" => {
            group.set_queued(true)?;
            let sent = [0, 1].map(|round| {
                ferry
                    .alloc_from(group.gpu(), &numbers(0, round, 999))
                    .unwrap()
            });
            sent.iter()
                .try_for_each(|src| group.send(1, src).map(drop))?;
            say("exiting");
            std::process::exit(0);
        }
        "dequeue-when-told" => {
            group.set_queued(true)?;
            hear();
            for round in [0, 1] {
                let mut dst = ferry.alloc::<i32>(group.gpu(), 999)?;
                group.recv(0, &mut dst)?;
                assert_eq!(ferry.to_vec(&dst)?, numbers(0, round, 999));
            }
        }
        "receive-when-told" => {
            hear();
            assert_eq!(
                ferry.to_vec(&group.recv_new::<i32>(0)?)?,
                numbers(0, 0, 999)
            );
        }
        "fork" => {
            // SAFETY: the child only waits for the test to close its input, and exits.
            unsafe {
                if libc::fork() == 0 {
                    libc::close(1);
                    libc::close(2);
                    libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            }
            say("forked");
            hear();
        }
        "exit" => std::process::exit(0),
        _ => unreachable!(),
    }
    Ok(())
}

#[test]
fn member() {
    let Ok(variable) = std::env::var(PART) else {
        return;
    };
    let (part, numbers) = variable.split_once(' ').unwrap();
    let numbers: Vec<usize> = numbers
        .split(' ')
        .map(|number| number.parse().unwrap())
        .collect();
    let may_time_out = matches!(
        part,
        "whatever-comes" | "hostile" | "other-user" | "host" | "queued-impatient"
    );
    let timeout = if may_time_out {
        TIME_TO_JOIN
    } else {
        2 * DEADLINE
    };
    let ferry = small().timeout(timeout).build().unwrap();
    if part == "other-user" {
        // SAFETY: it only changes this process's user.
        assert_eq!(unsafe { libc::setuid(65_534) }, 0);
    }
    say("ready");
    let ticket: Vec<u8> = serde_json::from_str(&hear()).unwrap();
    let outcome = ferry
        .join_group(
            &Ticket::from_bytes(&ticket).unwrap(),
            numbers[0],
            numbers[1],
            numbers[2],
        )
        .and_then(|mut group| {
            say("joined");
            play(part, &ferry, &mut group)
        });
    match outcome {
        Ok(()) => say("ended well"),
        Err(error) => say(&format!("ended by rank {:?}: {error}", error.rank())),
    }

    checked_copy(&ferry, numbers[2], numbers[2], MIB).unwrap();
    ferry.synchronize().unwrap();
    drop(ferry);
    assert!(eventually(|| shared_mappings().is_empty()));
    assert_eq!(inside::hazards(), "");
}

/// It is killed when it is dropped.
struct Process {
    child: Child,
    lines: Receiver<(String, Instant)>,
}

impl Process {
    /// The next line that starts so, and when it was said.
    fn hear(&self, start: &str) -> (String, Instant) {
        loop {
            let said = self
                .lines
                .recv_timeout(DEADLINE)
                .unwrap_or_else(|_| panic!("a member did not say {start:?}"));
            if said.0.starts_with(start) {
                return said;
            }
        }
    }

    fn finish(mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Each member is a part and a GPU. With `masks`, each sees only its own.
fn start(standin: &StandIn, members: &[(&str, usize)], masks: bool) -> Vec<Process> {
    let mut processes = Vec::new();
    for (rank, &(part, gpu)) in members.iter().enumerate() {
        let mut command = standin.command(std::env::current_exe().unwrap());
        command
            .args(["member", "--exact", "--nocapture"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        command.env(
            PART,
            format!(
                "{part} {rank} {} {}",
                members.len(),
                if masks { 0 } else { gpu }
            ),
        );
        command.envs(masks.then(|| ("CUDA_VISIBLE_DEVICES", gpu.to_string())));
        let mut child = command.spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                if let Some(said) = line.strip_prefix(MARK) {
                    _ = sender.send((said.to_owned(), Instant::now()));
                }
            }
        });
        processes.push(Process { child, lines });
    }
    let ticket = Rig::faulty(NVLINK, ["missing:nccl".parse().unwrap()])
        .ticket()
        .unwrap()
        .to_bytes();
    processes
        .iter()
        .for_each(|process| _ = process.hear("ready"));
    for process in &mut processes {
        writeln!(process.child.stdin.as_mut().unwrap(), "{ticket:?}").unwrap();
    }
    processes
}

fn without_nccl(machine: &str) -> StandIn {
    StandIn::new(machine).without_library("libnccl.so.2")
}

#[test]
fn processes_exchange_and_reduce_also_when_each_sees_only_its_own_gpu() {
    let standin = || without_nccl("dgx1-v100");
    for (standin, masks) in [
        (standin().lenient(), false),
        (standin(), false),
        (standin(), true),
    ] {
        for process in start(
            &standin,
            &[("rounds", 1), ("rounds", 4), ("rounds", 0)],
            masks,
        ) {
            assert_eq!(process.hear("ended").0, "ended well");
            process.finish();
        }
    }
}

/// The members' own deadline is longer than the test's.
fn assert_are_told(survivors: Vec<Process>, victim: usize, killed: Instant) {
    for process in survivors {
        let (said, when) = process.hear("ended");
        assert!(
            said.starts_with(&format!("ended by rank Some({victim})")),
            "{said}"
        );
        println!("told after {:?}: {said}", when - killed);
        process.finish();
    }
}

#[test]
fn a_member_that_is_killed_at_any_moment_is_named_and_leaves_nothing_behind() {
    let kills = std::env::var("GPUFERRY_KILLS").map_or(8, |count| count.parse().unwrap());
    let standin = without_nccl("dgx1-v100");
    let mut random = fastrand::Rng::with_seed(16);
    for kill in 0..kills {
        let mut processes = start(
            &standin,
            &[("for-ever", 1), ("for-ever", 4), ("for-ever", 0)],
            false,
        );
        let victim = random.usize(..3);
        if kill % 2 == 0 {
            processes[victim].hear("joined");
        } else {
            // It has mapped its own page, so the others know of it, and are setting up.
            let maps = format!("/proc/{}/maps", processes[victim].child.id());
            assert!(eventually(|| std::fs::read_to_string(&maps)
                .unwrap()
                .contains("memfd:gpuferry")));
        }
        std::thread::sleep(Duration::from_micros(random.u64(..60_000)));
        let killed = Instant::now();
        drop(processes.remove(victim));
        assert_are_told(processes, victim, killed);
    }
}

/// Each survivor also goes on using its GPU, and waits for all its streams.
#[test]
fn a_member_that_is_killed_leaves_no_queued_call_stuck() {
    let mut random = fastrand::Rng::with_seed(22);
    for machine in [GEFORCE, "4xa100-mesh"] {
        let standin = without_nccl(machine);
        let mut processes = start(
            &standin,
            &[("queued", 0), ("queued", 1), ("queued", 3)],
            false,
        );
        let victim = random.usize(..3);
        processes[victim].hear("running");
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        let killed = Instant::now();
        drop(processes.remove(victim));
        assert_are_told(processes, victim, killed);
    }
}

#[test]
#[ignore = "waits for a deadline"]
fn a_member_that_is_only_stopped_is_named_at_the_deadline() {
    let standin = without_nccl(GEFORCE);
    let mut processes = start(
        &standin,
        &[0, 1, 5].map(|gpu| ("queued-impatient", gpu)),
        false,
    );
    let victim = processes.remove(1);
    victim.hear("running");
    let pid = rustix::process::Pid::from_child(&victim.child);
    rustix::process::kill_process(pid, rustix::process::Signal::STOP).unwrap();
    assert_are_told(processes, 1, Instant::now());
}

#[test]
fn a_death_is_noticed_by_those_who_wait_for_others_though_a_child_has_the_sockets() {
    let standin = without_nccl(GEFORCE);
    let mut processes = start(
        &standin,
        &[("listen", 0), ("listen", 1), ("fork", 2)],
        false,
    );
    processes[2].hear("forked");
    for process in &processes[..2] {
        // Polling would give hundreds. The memory that the probes used is freed first.
        let is_quiet = |_| {
            let before = activity(process);
            std::thread::sleep(Duration::from_millis(500));
            activity(process).abs_diff(before) < 5
        };
        assert!((0..100).any(is_quiet), "a member that waits keeps waking");
    }
    let _keeps_the_child_alive = processes[2].child.stdin.take();
    let killed = Instant::now();
    processes.pop();
    assert_are_told(processes, 2, killed);
}

#[test]
fn a_process_that_exits_with_its_group_open_has_left_it() {
    let standin = without_nccl(GEFORCE);
    let processes = start(&standin, &[("listen", 0), ("exit", 1)], false);
    assert!(processes[0].hear("ended").0.contains("rank 1 has left"));
}

#[test]
fn a_process_that_exits_first_finishes_the_sends_that_it_has_started_or_queued() {
    for [sender, receiver] in [
        ["start-and-exit", "receive-when-told"],
        ["queue-and-exit", "dequeue-when-told"],
    ] {
        let standin = without_nccl(GEFORCE);
        let mut processes = start(&standin, &[(sender, 0), (receiver, 1)], false);
        processes[0].hear("exiting");
        std::thread::sleep(Duration::from_millis(300));
        writeln!(processes[1].child.stdin.as_mut().unwrap()).unwrap();
        assert_eq!(processes[1].hear("ended").0, "ended well");
        processes.into_iter().for_each(Process::finish);
    }
}

#[test]
fn what_a_hostile_member_writes_is_an_error_and_no_bad_access() {
    let standin = without_nccl("dgx1-v100");
    let groups: Vec<_> = (0..4)
        .map(|_| {
            start(
                &standin,
                &[("whatever-comes", 1), ("whatever-comes", 4), ("hostile", 0)],
                false,
            )
        })
        .collect();
    for process in groups.into_iter().flatten() {
        println!("{}", process.hear("ended by").0);
        process.finish();
    }
}

#[test]
#[ignore = "needs root, to start a process as another user"]
fn another_user_cannot_join_even_with_the_ticket() {
    assert!(
        rustix::process::geteuid().is_root(),
        "run this test as root"
    );
    let standin = without_nccl(GEFORCE);
    for process in start(&standin, &[("host", 0), ("other-user", 1)], false) {
        let (said, _) = process.hear("");
        assert!(said.contains("waiting for every rank to join"), "{said}");
    }
}

/// Another instance's driver then makes NCCL's id. So this is not among the library's tests, which count ids.
#[test]
fn a_ticket_outlives_the_ferry_that_made_it() {
    let ticket = Rig::new(NVLINK).ticket().unwrap();
    let join = |rank: usize| {
        let rig = Rig::on_host(&rank.to_string(), NVLINK, small());
        assert_eq!(rig.join_group(&ticket, rank, 2, 0).unwrap().rank(), rank);
    };
    std::thread::scope(|threads| {
        threads.spawn(|| join(0));
        join(1);
    });
}
