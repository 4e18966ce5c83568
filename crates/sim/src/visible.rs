//! Which GPUs the driver shows, and in which order.

use crate::machine::wiring::Wiring;

/// The machine's GPUs by CUDA ordinal, under `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`.
pub(crate) fn ordinals(wiring: &Wiring, mask: Option<&str>, by_pci_address: bool) -> Vec<usize> {
    let mut all: Vec<usize> = (0..wiring.gpus.len()).collect();
    if by_pci_address {
        all.sort_by_key(|&gpu| wiring.gpus[gpu].pci);
    }
    let Some(mask) = mask else { return all };

    let by_uuid = mask.trim_start().starts_with(['G', 'M']);
    let find = |entry: &str| {
        if by_uuid {
            let prefix = entry
                .strip_prefix("GPU-")
                .or_else(|| entry.strip_prefix("MIG-"))?;
            let mut hits = all
                .iter()
                .filter(|&&gpu| wiring.gpus[gpu].uuid.to_string().starts_with(prefix));
            hits.next().filter(|_| hits.next().is_none()).copied()
        } else {
            let digits = entry.split(|c: char| !c.is_ascii_digit()).next()?;
            all.get(digits.parse::<usize>().ok()?).copied()
        }
    };
    let mut shown = Vec::new();
    for gpu in mask.split(',').map_while(|entry| find(entry.trim())) {
        if shown.contains(&gpu) {
            return Vec::new();
        }
        shown.push(gpu);
    }
    shown
}

#[cfg(test)]
mod tests {
    use crate::Machine;

    #[test]
    fn masks_read_as_the_driver_reads_them() {
        let wiring = Machine::preset("dgx1-v100").unwrap().wiring;
        let shown = |mask: &str| super::ordinals(&wiring, Some(mask), false);
        assert_eq!(shown("3, 1x"), [3, 1]);
        assert_eq!(shown("0,1,8,2"), [0, 1]);
        assert_eq!(shown("0,2,-1,1"), [0, 2]);
        assert_eq!(
            shown(&format!("GPU-{},2", &wiring.gpus[5].uuid.to_string()[..8])),
            [5]
        );
        for hides_all in ["", "8", "0,1,0", "GPU-"] {
            assert_eq!(shown(hides_all), [0; 0], "{hides_all:?}");
        }
    }
}
