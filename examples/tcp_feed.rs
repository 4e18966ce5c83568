//! A process with no GPU feeds one over TCP. The bytes go from the socket straight into the pinned
//! ring, so memory stays constant however much is sent.
//!
//! With no arguments it listens on the loopback interface, and starts a feeder of its own.

mod common;

use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

const BYTES: usize = 96 << 20;

/// Made-up data, the same in both processes.
fn data() -> impl Read {
    struct Counting(u64);
    impl Read for Counting {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            for byte in &mut *out {
                self.0 += 1;
                *byte = (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
            }
            Ok(out.len())
        }
    }
    Counting(0).take(BYTES as u64)
}

fn main() -> common::Outcome {
    if let Some(address) = std::env::args().nth(1) {
        io::copy(&mut data(), &mut TcpStream::connect(address)?)?;
        return Ok(());
    }
    let (ferry, gpu, _) = common::open()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut feeder = Command::new(std::env::current_exe()?)
        .arg(listener.local_addr()?.to_string())
        .spawn()?;
    let (socket, _) = listener.accept()?;
    // gpuferry's deadlines cover the GPU, and this one covers the socket.
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;

    let mut buffer = ferry.alloc::<u8>(gpu, BYTES)?;
    let watched =
        ferry.with_progress(|done, total| eprint!("\r{} of {} MiB", done >> 20, total >> 20));
    watched.upload_from(socket, &mut buffer)?;
    feeder.wait()?;

    let mut expected = Vec::new();
    data().read_to_end(&mut expected)?;
    assert!(ferry.to_vec(&buffer)? == expected);
    println!(
        "\nGPU {gpu} has every byte, through {} MiB of pinned memory.",
        ferry.stats().pinned_bytes >> 20
    );
    Ok(())
}
