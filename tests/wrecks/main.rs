//! A report from any wreck, with the ending that the process has without us.
//!
//! Each row is a test. The table in `docs/dependability.md` is their output: the ignored test
//! `write_the_table` renews it. `ROUNDS` shortens the soak, and `ONLY_ROW` picks its rows by their text.

mod others;
mod row;
mod rows;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;
use std::{env, fs, thread};

use harness::build;
use row::Row;
use rows::ROWS;

/// Checks each row `times` times, and returns the table's lines.
///
/// There are more rows under way than cores, so they are each other's load, and their waits overlap.
fn check_all(times: usize) -> Vec<String> {
    let only = env::var("ONLY_ROW").unwrap_or_default();
    let rows = ROWS.iter().filter(|row| row.state.contains(&only) && row.can_run());
    let rows: Vec<_> = rows.map(|row| (row, OnceLock::new())).collect();
    let (next, failures) = (AtomicUsize::new(0), Mutex::new(BTreeMap::new()));
    // A row runs in streaks, since a virtual machine is slow to hand over memory that has lain free.
    let streak = times.min(20);
    let work = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for turn in turns.take_while(|&turn| turn < times.div_ceil(streak) * rows.len()) {
            let (row, ending) = &rows[turn % rows.len()];
            for _ in 0..streak {
                let check = || row.check(*ending.get_or_init(|| row.ending_without_us()));
                // A panic names its thread.
                let named = thread::Builder::new().name(row.state.into());
                if thread::scope(|it| named.spawn_scoped(it, check).unwrap().join()).is_err() {
                    *failures.lock().unwrap().entry(row.state).or_insert(0) += 1;
                }
            }
        }
    };
    // Few enough that the largest rows seldom hold their gigabytes twice over.
    let workers = (2 * thread::available_parallelism().unwrap().get()).min(12);
    thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(work))));
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "failures in {times} runs: {failures:#?}");
    rows.iter().map(|(row, ending)| row.describe(*ending.get().unwrap())).collect()
}

const PAGE: &str = "docs/dependability.md";

fn holds_and_is_in_the_docs(row: &Row) {
    if !row.can_run() {
        return println!("skipped: it needs root, glibc or strace");
    }
    let ending = row.ending_without_us();
    row.check(ending);
    // The table records the endings on x86_64.
    let (line, page) = (row.describe(ending), include_str!("../../docs/dependability.md"));
    assert!(page.contains(&line) || !cfg!(target_arch = "x86_64"), "{PAGE} lacks this:\n{line}");
}

#[test]
#[ignore = "it changes the docs"]
fn write_the_table() {
    const HEADER: &str = "| State of the process | What is left | `missing` says | Ending, as without lastgasp |\n|---|---|---|---|\n";
    let (lines, path) = (check_all(1), build::root().join(PAGE));
    assert_eq!(lines.len(), ROWS.len(), "some rows cannot run here");
    let page = fs::read_to_string(&path).unwrap();
    let (before, table) = page.split_once(HEADER).unwrap();
    let after: String =
        table.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    fs::write(path, [before, HEADER, &lines.concat(), &after].concat()).unwrap();
}

#[test]
#[ignore = "the soak takes minutes"]
fn soak() {
    let times = env::var("ROUNDS").map_or(100, |rounds| rounds.parse().unwrap());
    let start = Instant::now();
    let rows = check_all(times).len();
    println!("{rows} rows held {times} times in a row, in {:.0?}", start.elapsed());
}
