//! `lastgasp symbolize` in the place of addr2line.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use harness::Ending;

use super::{LASTGASP, Workshop, lastgasp};

#[test]
fn every_mix_of_flags_prints_what_addr2line_prints() {
    let mut shop = Workshop::new("gcc", "-gdwarf-4");
    shop.addresses.push("0xffffff".into());
    for mix in 1..64 {
        let letters = "afCips".chars().enumerate().filter(|(bit, _)| mix >> bit & 1 == 1);
        let flags = format!("-{}", letters.map(|(_, letter)| letter).collect::<String>());
        let theirs = shop.sh(&format!("addr2line -e lib.so {flags} {}", shop.addresses.join(" ")));
        assert_eq!(shop.symbolize("lib.so", &[&flags]).stdout, theirs, "{flags}");
    }
}

#[test]
fn a_link_named_addr2line_is_the_command() {
    let shop = Workshop::new("gcc", "");
    let text = shop.sh(&format!(
        "ln -s '{LASTGASP}' addr2line; ./addr2line -f -C -e lib.so -i --help >/dev/null
         echo {} | ./addr2line -f -C -e lib.so -i",
        shop.addresses.join(" ")
    ));
    assert_eq!(text, shop.symbolize("lib.so", &["-fCi"]).stdout);
}

#[test]
fn each_line_of_a_pipe_is_answered_before_the_next_is_sent() {
    let shop = Workshop::new("gcc", "");
    let mut run = lastgasp("symbolize").arg("-aps").arg("-e").arg(shop.path("lib.so"));
    run.command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut running = run.start();
    let mut input = running.child.stdin.take().unwrap();
    let mut answers = BufReader::new(running.child.stdout.take().unwrap()).lines();
    let address = &shop.addresses[0];
    let upper = address.to_uppercase();
    for typed in [
        format!("\u{feff}{address}\n"),
        format!("\r\n\n  0X{upper} \r\n"),
        format!("[0x{address:0>16}],\n"),
        format!("(+0x{address})\n"),
        format!("lib.so+0x{address}\n"),
    ] {
        input.write_all(typed.as_bytes()).unwrap();
        let answer = answers.next().unwrap().unwrap();
        assert!(
            answer.starts_with(&format!("0x{address:0>16}: symbols.c:")),
            "{typed:?}: {answer}"
        );
    }
    input.write_all(b"main\x1b\n").unwrap();
    assert!(answers.next().unwrap().unwrap().ends_with("??:0"));
    writeln!(input, "other.so+0x{address}").unwrap();
    assert!(answers.next().unwrap().unwrap().ends_with("??:0"));
    drop(input);
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Exit(1));
    assert!(outcome.stderr.contains("`main") && !outcome.stderr.contains('\x1b'), "{outcome:?}");
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let shop = Workshop::new("gcc", "");
    let mut run = shop.command("lib.so", &[]);
    run.command.stdout(std::io::pipe().unwrap().1);
    let outcome = run.finish();
    assert_eq!((outcome.ending, outcome.stderr.as_str()), (Ending::Exit(0), ""));
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let shop = Workshop::new("gcc", "");
    shop.sh(": > empty; head -c 3000 lib.so > cut; seq 99 > text; mkfifo pipe; mkdir dir
             as --32 /dev/null -o small 2>/dev/null || printf '\\177ELF\\1%060d' 0 > small");
    for (file, cause) in [
        ("absent", "No such file"),
        ("empty", "it is empty"),
        ("cut", "it is cut off or damaged"),
        ("text", "it is not an ELF or Mach-O file"),
        ("pipe", "it is not a regular file"),
        ("dir", "it is not a regular file"),
        ("small", "it is a 32-bit file"),
        ("lib.o", "it is an object file"),
    ] {
        let outcome = shop.command(file, &[]).finish();
        assert_eq!(outcome.ending, Ending::Exit(1), "{file}");
        assert!(outcome.stderr.contains(&format!("{file}: {cause}")), "{}", outcome.stderr);
    }
}

#[test]
fn control_characters_in_a_symbol_stay_text() {
    let shop = Workshop::new("gcc", "-g0");
    shop.sh("objcopy --redefine-sym \"hidden_step=$(printf 'red\\033[31m')\" lib.so");
    let text = shop.symbolize("lib.so", &[]).stdout;
    assert!(text.starts_with("red") && !text.contains('\x1b'), "{text:?}");
}
