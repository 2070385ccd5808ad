//! A Rustler NIF that dies in the way and the place you ask for. `crashy.erl` is its module.
// Rustler's macros name a target that this compiler may not know.
#![allow(unexpected_cfgs)]

mod ways;

use rustler::{Env, NifUnitEnum, Resource, ResourceArc, Term};
use ways::Way;

rustler::init!("crashy", load = load);

fn load(_: Env<'_>, way: Term<'_>) -> bool {
    // These are all the lines that your own NIF needs.
    if let Err(error) = lastgasp::init() {
        eprintln!("no crash reports: {error}");
    }

    lastgasp::annotate("example", "crashy");
    if let Ok(way) = way.decode() {
        ways::die(way);
    }
    true
}

#[rustler::nif]
fn on_normal(way: Way) -> Done {
    ways::die(way);
    Done::Ok
}

#[rustler::nif(schedule = "DirtyCpu")]
fn on_dirty_cpu(way: Way) -> Done {
    ways::die(way);
    Done::Ok
}

#[rustler::nif(schedule = "DirtyIo")]
fn on_dirty_io(way: Way) -> Done {
    ways::die(way);
    Done::Ok
}

#[rustler::nif(schedule = "DirtyIo")]
fn on_own_thread(way: Way) -> Done {
    let worker =
        std::thread::Builder::new().name("worker".to_owned()).spawn(move || ways::die(way));
    worker.expect("a thread").join().expect("a worker that does not panic");
    Done::Ok
}

/// Returns a resource that dies when it is collected.
#[rustler::nif]
fn doomed_resource(way: Way) -> ResourceArc<Doomed> {
    ResourceArc::new(Doomed(way))
}

/// Does as little as a NIF can.
#[rustler::nif]
fn ping() -> Done {
    Done::Ok
}

#[derive(NifUnitEnum)]
enum Done {
    Ok,
}

struct Doomed(Way);

#[rustler::resource_impl]
impl Resource for Doomed {}

impl Drop for Doomed {
    fn drop(&mut self) {
        ways::die(self.0);
    }
}
