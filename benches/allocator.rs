//! What `lastgasp::Allocator` costs against the allocator it wraps, and how close its profile comes.
//!
//! Both run in one process, in short alternating rounds, since two builds differ by more than the
//! effect. `LD_PRELOAD` puts another `malloc` under both.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use harness::{Random, Run};

static PROFILED: lastgasp::Allocator = lastgasp::Allocator::system();
static IS_PROFILED: AtomicBool = AtomicBool::new(true);

/// Switched only between rounds, each of which frees all that it allocates.
struct Switch;

#[global_allocator]
static SWITCH: Switch = Switch;

/// Each side is reached by one jump, as a global allocator's functions are.
macro_rules! switch {
    ($($method:ident($($name:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $method(&self, $($name: $kind),*) -> $result {
            #[inline(never)]
            unsafe fn through<A: GlobalAlloc>($($name: $kind,)* allocator: &A) -> $result {
                // SAFETY: the caller's promises are passed on.
                unsafe { allocator.$method($($name),*) }
            }
            // SAFETY: both sides end in the system's allocator.
            unsafe {
                if IS_PROFILED.load(Relaxed) { through($($name,)* &PROFILED) } else { through($($name,)* &System) }
            }
        }
    )*};
}

// SAFETY: both sides end in the system's allocator.
unsafe impl GlobalAlloc for Switch {
    switch! {
        alloc(layout: Layout) -> *mut u8;
        alloc_zeroed(layout: Layout) -> *mut u8;
        dealloc(block: *mut u8, layout: Layout) -> ();
        realloc(block: *mut u8, layout: Layout, size: usize) -> *mut u8;
    }
}

/// Parses JSON into a tree and prints it again.
fn json(text: &str) {
    for _ in 0..4 {
        let tree: serde_json::Value = serde_json::from_str(text).expect("valid JSON");
        black_box(tree.to_string());
    }
}

/// Builds an index from formatted words to growing lists of strings.
fn index() {
    let (mut random, mut index) = (Random(1), BTreeMap::<String, Vec<String>>::new());
    for number in 0..20_000 {
        let word = format!("word{}", random.below(2000));
        index.entry(word).or_default().push(number.to_string());
    }
    black_box(index);
}

/// The worst case: nothing but the allocator's fastest path.
fn bare() {
    for number in 0..400_000 {
        black_box(Vec::<u8>::with_capacity(16 + number % 8 * 16));
    }
}

fn on_two_threads(work: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        scope.spawn(&work);
        work();
    });
}

/// Of all threads. Unlike the wall clock it leaves out the machine's other work.
fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The sorted ratios of profiled to plain time, and the median plain time.
fn compare(work: &dyn Fn()) -> (Vec<f64>, f64) {
    let time = |profiled| {
        IS_PROFILED.store(profiled, Relaxed);
        let start = cpu_seconds();
        work();
        cpu_seconds() - start
    };
    let (mut ratios, mut plain) = (Vec::with_capacity(8192), Vec::with_capacity(8192));
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(10) {
        // This order cancels a drift in the machine's speed.
        let times = [false, true, true, false].map(time);
        ratios.push((times[1] + times[2]) / (times[0] + times[3]));
        plain.push(times[0]);
    }
    ratios.sort_by(f64::total_cmp);
    plain.sort_by(f64::total_cmp);
    (ratios, plain[plain.len() / 2])
}

fn overhead() {
    let row = |id: usize| serde_json::json!({ "id": id, "name": format!("user {id}"), "tags": ["a", "b", "c"] });
    let text = serde_json::Value::from_iter((0..2000).map(row)).to_string();
    let workloads: [(&str, &dyn Fn()); 4] = [
        ("parse and print JSON", &|| json(&text)),
        ("the same on two threads", &|| on_two_threads(|| json(&text))),
        ("index of strings", &index),
        ("400,000 bare malloc and free", &bare),
    ];
    println!("| Workload | Plain round | Overhead: median (95% interval) |\n|---|---|---|");
    for (name, work) in workloads {
        let (ratios, plain) = compare(work);
        // The rank of the true median scatters by half the root of the count.
        let (middle, reach) = (ratios.len() / 2, ratios.len().isqrt());
        let [low, median, high] =
            [middle - reach, middle, middle + reach].map(|rank| (ratios[rank] - 1.0) * 100.0);
        println!("| {name} | {:.1} ms | {median:.1}% ({low:.1} to {high:.1}) |", plain * 1e3);
    }
}

#[inline(never)]
fn hold() -> Box<[u8; 256]> {
    black_box(Box::new([1; 256]))
}

/// The child: leaks `mib`, and frees `churn` times as much meanwhile.
fn leak(mib: usize, churn: usize, is_same_site: bool) {
    lastgasp::init().expect("init");
    for _ in 0..(mib << 20) / 256 {
        for turn in 0..=churn {
            match turn {
                0 => std::mem::forget(hold()),
                _ if is_same_site => drop(hold()),
                _ => drop(black_box(Box::new([2u8; 256]))),
            }
        }
    }
    lastgasp::snapshot("held").expect("a snapshot");
}

fn accuracy() {
    println!("\n| Top holder | Freed meanwhile | Error of 20 runs: median, worst |\n|---|---|---|");
    let apart = [(16u64, 0), (256, 0), (256, 1), (256, 10), (16, 100)].map(|it| (it, "other"));
    let together = [(256, 1), (256, 10)].map(|it| (it, "the same"));
    for ((mib, churn), site) in apart.into_iter().chain(together) {
        let error = |_| {
            let child = Run::new(std::env::current_exe().expect("our own path"));
            let outcome = child.args(["leak", &mib.to_string(), &churn.to_string(), site]).finish();
            let held = outcome.report().held_by("allocator::hold");
            held.abs_diff(mib << 20) as f64 * 100.0 / (mib << 20) as f64
        };
        let mut errors: Vec<_> = (0..20).map(error).collect();
        errors.sort_by(f64::total_cmp);
        let (freed, median, worst) = (mib * churn, errors[10], errors[19]);
        println!("| {mib} MiB | {freed} MiB, from {site} code | {median:.1}%, {worst:.1}% |");
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["leak", mib, churn, site] => {
            leak(mib.parse().expect("a size"), churn.parse().expect("a count"), site != "other")
        }
        ["overhead"] => overhead(),
        ["accuracy"] => accuracy(),
        _ => {
            overhead();
            accuracy();
        }
    }
}
