//! What the faulting instruction adds to the cause.

use super::*;

#[test]
fn a_wild_pointer_is_given_with_its_register_and_its_look() {
    let Some(library) = library() else { return };
    for (cause, value, look) in [
        ("letters", "0x4141414141414141", "looks like text"),
        ("freed", "0x5a5a5a5a5a5a5a5a", "freed memory"),
    ] {
        let report = loading(library, cause).finish().report();
        let register = report.json["instruction"]["register"].as_str().expect("a register");
        assert_eq!(report.crashed()["registers"][register], value);
        assert_head_has(&report, &[&format!("{register} is {value}"), look]);
    }
}

#[test]
fn a_trap_is_told_from_an_instruction_that_the_cpu_lacks() {
    let Some(library) = library() else { return };
    let trap = loading(library, "trap").finish().report();
    assert_head_has(&trap, &["ud2, a deliberate trap"]);
    assert!(!trap.summary.contains("target-cpu"));

    let lacking = loading(library, "xeon phi").finish().report();
    assert_head_has(&lacking, &["needs AVX-512ER", "lacks", "target-cpu"]);
    assert!(lacking.summary.contains("62 f2 7d 48 c8 c1"), "{}", lacking.summary);
}
