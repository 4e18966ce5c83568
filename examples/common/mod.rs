//! What the examples share.

use gpuferry::Ferry;
use gpuferry::sim::{Machine, Simulator};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The real GPUs if there are two, and otherwise a simulated machine; and its two most distant GPUs.
pub fn open() -> Outcome<(Ferry, usize, usize)> {
    const PRESET: &str = "dual-socket-8x3090";
    let ferry = match Ferry::new() {
        Ok(ferry) if ferry.topology().gpus().len() > 1 => {
            println!("Running on this machine's GPUs.");
            ferry
        }
        fewer => {
            println!(
                "There are not two GPUs here ({}).",
                fewer.map_or_else(|error| error.to_string(), |_| "there is one".into())
            );
            println!("Running the simulated {PRESET}: speeds are a model's, not measurements.");
            Ferry::simulated(&Simulator::new(&Machine::preset(PRESET)?))?
        }
    };
    let (far, near) = ferry.topology().most_distant_pair();
    Ok((ferry, far, near))
}
