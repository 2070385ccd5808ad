//! The NIF that `subject.erl` loads.

mod fault;
mod handler;

/// Returns the milliseconds it took.
#[rustler::nif]
fn install() -> f64 {
    let start = std::time::Instant::now();
    handler::install();
    start.elapsed().as_secs_f64() * 1e3
}

#[rustler::nif]
fn nothing() {}

#[rustler::nif(schedule = "DirtyIo")]
fn snapshot() {
    #[cfg(feature = "lastgasp")]
    lastgasp::snapshot("benchmark").expect("a snapshot");
    #[cfg(not(feature = "lastgasp"))]
    std::thread::sleep(std::time::Duration::from_millis(30));
}

#[rustler::nif]
fn crash() {
    fault::when_told();
}

rustler::init!("subject");
