//! `gpuferry nccl`. What the library then does is tested in its own crate.

pub mod support;

use support::{Folder, GPUFERRY, finish, outputs};

#[test]
fn it_becomes_the_command_whose_children_load_the_library() {
    // The second cache folder cannot be made, so a temporary one serves.
    for cache in ["a cache", "a file"] {
        let folder = Folder::default();
        folder.write("a file", "");
        let script = r#"grep -c libgpuferry_nccl.so /proc/self/maps
            readlink "${LD_LIBRARY_PATH%:/earlier}/libnccl.so"; echo "$1"; exit 7"#;
        let mut command = folder.command("LD_LIBRARY_PATH=/earlier nccl -- sh -c");
        command
            .args([script, "sh", "--json $HOME"])
            .env("XDG_CACHE_HOME", folder.path().join(cache))
            .env("TMPDIR", folder.path());
        let (out, errors) = finish(&mut command, 7);
        let lines = Vec::from_iter(out.lines());
        assert!(lines[0] != "0" && errors.is_empty(), "{errors}");
        assert!(lines[1].ends_with("/libgpuferry_nccl.so"), "{out}");
        assert_eq!(lines[2], "--json $HOME");
    }
}

#[test]
fn it_says_what_is_missing() {
    let folder = Folder::default();
    let mut command = folder.command("nccl -- no-such-program");
    let (_, errors) = finish(command.env("XDG_CACHE_HOME", folder.path()), 1);
    assert!(
        errors.contains("cannot run \"no-such-program\""),
        "{errors}"
    );
    assert!(outputs("nccl", 2).1.contains("<COMMAND>"));
    assert!(
        outputs("nccl --machine 1xh100 -- true", 2)
            .1
            .contains("gpuferry standin")
    );

    let beside = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let alone = beside.path().join("gpuferry");
    std::fs::hard_link(GPUFERRY, &alone).unwrap();
    let (_, errors) = finish(std::process::Command::new(alone).args(["nccl", "true"]), 1);
    assert!(
        errors.contains("cargo build --release") && errors.contains("python -m gpuferry.nccl"),
        "{errors}"
    );
}
