//! Real programs, stopped at random moments, against libgcc's unwinder.

use std::path::PathBuf;
use std::process::Command;

use harness::{Run, build, hosts};

use super::recording::{ARCHES, Recording, Toolchain, addresses, has_guess};

const SAMPLES_EACH: usize = 2500;
const PERL: &str = r#"my %h; $h{sprintf "%x", $_ * 7919} = $_ for 1..60000;
    my $n = grep /(a.*b){2}/, sort { $h{$b} <=> $h{$a} } keys %h; time for 1..100000"#;
const PYTHON: &str = "import decimal, hashlib, json, time, zlib
for i in range(3000):
    text = json.dumps([str(decimal.Decimal(i).sqrt()), time.time(), list(range(99))]).encode()
    hashlib.sha512(zlib.compress(text) * 50).digest()";

/// C with and without assembly, C++ and Rust.
fn programs() -> Option<[(PathBuf, Vec<String>); 4]> {
    let ask = |program, question: &[&str]| {
        PathBuf::from(build::succeed(Command::new(program).args(question)).trim())
    };
    let source = |path| build::root().join(path).display().to_string();
    let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect();
    let python = ask(hosts::tool("python3")?, &["-c", "import sys; print(sys.executable)"]);
    let compiler = ask(hosts::tool("cc")?, &["-print-prog-name=cc1"]);
    let triple = format!("{}-linux-gnu", std::env::consts::ARCH);
    let stepper = source("tests/support/fixtures/unwind/stepper.c");
    let rustfmt = ask(hosts::tool("rustc")?, &["--print", "sysroot"]).join("bin/rustfmt");
    Some([
        (hosts::tool("perl")?, words(&["-e", PERL])),
        (python, words(&["-c", PYTHON])),
        (compiler, words(&["-quiet", "-O2", "-imultiarch", &triple, &stepper, "-o", "out.s"])),
        (rustfmt, words(&["--edition=2024", "--emit=stdout", &source("src/unwind/mod.rs")])),
    ])
}

#[test]
fn ten_thousand_random_stacks_agree_with_libgcc() {
    let native = ARCHES.into_iter().find(|arch| arch.name() == std::env::consts::ARCH);
    let (Some(tools), Some(programs)) = (native.and_then(Toolchain::find), programs()) else {
        return;
    };
    let sampler = tools.compile("sampler.so", &["-shared", "-fPIC", "-Wl,-z,now", "sampler.c"]);
    let (mut same, mut different, mut set_aside) = (0, 0, 0);
    for (index, (program, arguments)) in programs.into_iter().enumerate() {
        while let wanted @ 1.. = (index + 1) * SAMPLES_EACH - same - different {
            let run = Run::new(&program).args(&arguments).env("LD_PRELOAD", &sampler);
            let recording = Recording::of(tools.arch, run.env("SAMPLE_COUNT", wanted.to_string()));
            assert!(!recording.samples.is_empty(), "{} was never sampled", program.display());
            let executable = recording.modules[0].range();
            recording.unwinding(|walker| {
                for sample in &recording.samples {
                    let stack = walker.walk(sample);
                    let ours = addresses(&stack);
                    if ours == sample.truth {
                        same += 1;
                        continue;
                    }
                    // libgcc stops at code that has no table, so it cannot judge what lies beyond.
                    let gave_up = !executable.contains(sample.truth.last().unwrap());
                    let went_on = ours.starts_with(&sample.truth) && has_guess(&stack);
                    *if gave_up && went_on { &mut set_aside } else { &mut different } += 1;
                    let (ours, theirs) =
                        (recording.describe(&ours), recording.describe(&sample.truth));
                    println!("  ours: {ours:?}\nlibgcc: {theirs:?}");
                }
            });
            assert!(set_aside < SAMPLES_EACH, "libgcc cannot unwind {}", program.display());
        }
    }
    println!("{same} the same, {different} different; libgcc gave up on {set_aside} more");
    assert!(1000 * same >= 999 * (same + different), "fewer than 99.9% agree");
}
