//! Safe code cannot touch or free memory that a transfer in flight still uses.
//!
//! After a compiler upgrade, `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
#[ignore = "the expected messages are those of one compiler release"]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
