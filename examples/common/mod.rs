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
            if std::env::var_os("GPUFERRY_STANDIN_MACHINE").is_some() {
                println!("They are the stand-in's: speeds are not measurements.");
            }
            ferry
        }
        fewer => {
            let reason = match fewer {
                Ok(_) => "there is one".to_string(),
                Err(error) => error.to_string(),
            };
            println!("There are not two GPUs here ({reason}).");
            println!("Running the simulated {PRESET}: speeds are a model's, not measurements.");
            Ferry::simulated(&Simulator::new(&Machine::preset(PRESET)?))?
        }
    };
    let (far, near) = ferry.topology().most_distant_pair();
    Ok((ferry, far, near))
}
