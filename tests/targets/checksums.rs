//! What checking costs a copy.

use gpuferry::Ferry;
use gpuferry::sim::Schedule;

use crate::support::*;
use crate::table::Target::{Microseconds, Within};
use crate::table::publish;
use crate::{EIGHT_5090S, rate};

#[test]
fn what_checking_costs_is_as_published() {
    let columns = [
        "One copy",
        "4 KiB (target: 8 µs)",
        "64 KiB (target: 8 µs)",
        "64 MiB",
        "1 GiB",
        "Target",
    ];
    publish("checking", &columns, |table| {
        for (preset, to, most) in [
            (GEFORCE, 7, 0.03),
            (EIGHT_5090S, 7, 0.03),
            (PCIE_PEERS, 1, 0.03),
            (NVLINK, 1, 0.10),
            ("4xa100-mesh", 1, 0.10),
            ("hgx-8xh100", 1, 0.10),
        ] {
            let rigs = [Ferry::builder(), Ferry::builder().verify(false)]
                .map(|settings| Rig::with(preset, Schedule::Timed, settings, []));
            let work = format!(
                "`{}` on `{preset}`",
                rigs[0].plan(0, to, GIB).unwrap().route()
            );
            let mut row = vec![work.clone()];
            for bytes in [4 * KIB, 64 * KIB, 64 * MIB, GIB] {
                let [checked, unchecked] = rigs.each_ref().map(|rig| {
                    bytes as f64 / 1e3 / rate(&rig.sim, rig, &[(0, to)], bytes).unwrap()
                });
                let name = format!("{work}, {} KiB", bytes / KIB);
                row.push(match bytes < MIB {
                    true => table.hold([(name, checked - unchecked)], Microseconds(8.0)),
                    false => table.hold([(name, checked / unchecked - 1.0)], Within(most)),
                });
            }
            row.push(format!("{:.0}%", 100.0 * most));
            table.row(row);
        }
    });
}
