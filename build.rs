//! Picks the back end for the target, records build facts for reports, and gives the command its plugin.

#[path = "build/plugin.rs"]
mod plugin;

use std::process::Command;
use std::{env, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!(r#"cargo::rustc-check-cfg=cfg(backend, values(none(), "linux", "macos"))"#);
    println!("cargo::rustc-check-cfg=cfg(checks)");

    let var = |name: &str| env::var(name).unwrap_or_default();
    let os = var("CARGO_CFG_TARGET_OS");
    let known_cpu = matches!(var("CARGO_CFG_TARGET_ARCH").as_str(), "x86_64" | "aarch64")
        && var("CARGO_CFG_TARGET_POINTER_WIDTH") == "64"
        && var("CARGO_CFG_TARGET_ENDIAN") == "little";
    if known_cpu && matches!(os.as_str(), "linux" | "macos") {
        println!("cargo::rustc-cfg=backend");
        println!("cargo::rustc-cfg=backend=\"{os}\"");
        if os == "linux" && env::var_os("CARGO_FEATURE_CHECK").is_some() {
            println!("cargo::rustc-cfg=checks");
        }
    }

    let compiler = Command::new(var("RUSTC")).arg("--version").output();
    let compiler = compiler.map(|output| output.stdout).unwrap_or_default();
    let compiler = String::from_utf8_lossy(&compiler);
    println!("cargo::rustc-env=LASTGASP_RUSTC={}", compiler.trim());
    println!("cargo::rustc-env=LASTGASP_TARGET={}", var("TARGET"));

    if known_cpu && os == "linux" && env::var_os("CARGO_FEATURE_CLI").is_some() {
        plugin::provide()?;
    }
    Ok(())
}
