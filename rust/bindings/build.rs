//! Builds the llama.cpp plug-in, which maturin puts in the wheel beside this module.
//!
//! It is a second shared library, and must load into programs that have no Python. Cargo cannot yet
//! depend on one, so this runs Cargo again.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PLUG_IN: &str = "libmoeplace_ggml.so";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for source in ["../core/src", "../ggml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // Lints and tests have no use for it.
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" || env::var("PROFILE")? != "release" {
        return Ok(());
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--package", "moeplace-ggml", "--target", &target])
        .arg("--target-dir")
        .arg(out.join("target"))
        .status()?;
    if !status.success() {
        return Err(format!("the llama.cpp plug-in did not build: {status}").into());
    }
    fs::copy(out.join("target").join(target).join("release").join(PLUG_IN), out.join(PLUG_IN))?;
    Ok(())
}
