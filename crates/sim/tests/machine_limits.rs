//! Whatever a description holds, reading it is quick and says little.

use gpuferry_sim::{Hints, Machine};

const SAMPLES: [&str; 4] = [
    include_str!("fixtures/bridged-pair.txt"),
    include_str!("fixtures/nested-switches.xml"),
    include_str!("fixtures/version-1.toml"),
    include_str!("fixtures/version-2.toml"),
];

/// The bound leaves room for the list of models.
#[track_caller]
fn assert_short(outcome: Result<Machine, gpuferry_sim::MachineError>) {
    let said = match outcome {
        Ok(machine) => machine.assumptions().join(" "),
        Err(error) => error.to_string(),
    };
    assert!(said.len() < 3000, "{}", &said[..200]);
}

#[test]
fn no_word_or_value_is_repeated_at_length() {
    for sample in SAMPLES {
        let is_word = |at: usize| sample.as_bytes()[at].is_ascii_alphanumeric();
        for end in (1..sample.len()).filter(|&at| is_word(at - 1) && !is_word(at)) {
            for filler in ["0", "x"] {
                let text = [&sample[..end], &filler.repeat(3500), &sample[end..]].concat();
                assert_short(Machine::parse(&text, &Hints::default()));
            }
        }
    }
    let long = "x".repeat(1 << 20);
    assert_short(Machine::preset(&long));
    assert_short(Machine::parse(SAMPLES[0], &Hints::default().gpu(&long)));
    assert_short(Machine::parse(
        &format!("GPU 0: NVIDIA {long}\n{}", SAMPLES[0]),
        &Hints::default(),
    ));
}

/// Each would take hours if the time grew with the square of the text.
#[test]
fn text_that_repeats_itself_is_read_in_linear_time() {
    for piece in [
        "NVIDIA ",
        "GPU 0: NVIDIA Z1\n",
        "GPU 0: x\n",
        "SYS",
        "NV1",
        "0,",
        "N/A",
        "RTX 9 ",
    ] {
        let text = format!("{}\n{}", piece.repeat((1 << 20) / piece.len()), SAMPLES[0]);
        assert_short(Machine::parse(&text, &Hints::default()));
    }
    for element in [
        r#"<pci busid="0:1:0.0"/>"#,
        r#"<cpu host_hash="1"/>"#,
        "<!-- -->",
    ] {
        let many = element.repeat((1 << 20) / element.len());
        let text = SAMPLES[1].replace("</system>", &format!("{many}</system>"));
        assert_short(Machine::parse(&text, &Hints::default()));
    }
}

#[test]
fn a_value_that_would_be_read_for_each_of_many_gpus_is_bounded() {
    let padding = " ".repeat(1 << 20);
    let text = format!("format_version = 1\n[[gpu]]\nmodel = 'l4{padding}'\ncount = 256");
    let message = Machine::parse(&text, &Hints::default())
        .unwrap_err()
        .to_string();
    assert!(message.contains("over the limit of 64 KiB"), "{message}");
}
